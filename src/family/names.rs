//! Tensor names: which are never used on text, and how a family's own spellings become the common ones.

/// Modules of a multimodal model that never see text, and heads that only speed up decoding.
const UNUSED_MODULES: [&str; 11] = [
    "audio_tower",
    "embed_audio",
    "embed_vision",
    "mtp",
    "multi_modal_projector",
    "perception_emb_norm",
    "vision_adapter",
    "vision_embedder",
    "vision_projection",
    "vision_tower",
    "visual",
];

pub fn is_unused_on_text(name: &str) -> bool {
    name.split('.').any(|part| UNUSED_MODULES.contains(&part))
}

/// Each pair is applied in order, to whole parts of the name.
pub fn renamed(name: &str, pairs: &[(&str, &str)]) -> String {
    let mut dotted = format!(".{name}.");
    for (theirs, ours) in pairs {
        dotted = dotted.replace(&format!(".{theirs}."), &format!(".{ours}."));
    }
    dotted.trim_matches('.').to_owned()
}

/// The layer that a tensor is in, and the rest of its name.
pub fn in_layer(name: &str) -> Option<(usize, &str)> {
    let (layer, rest) = name.split_once("layers.")?.1.split_once('.')?;
    Some((layer.parse().ok()?, rest))
}

"""Seeded choices of the config keys that many families share."""

import random

ACTIVATIONS = ["silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh", "quick_gelu", "relu", "relu2"]
ROPES = ["default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional"]
# Proportional rotary gives `partial_rotary_factor` another meaning.
PARTIAL_ROPES = ["default", "default", "linear", "dynamic", "yarn", "llama3", "longrope"]
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.layers, self.heads, self.width = self.randint(1, 3), self.choice([2, 4, 6]), self.choice([8, 16])
        self.hidden = self.heads * self.width

    def flip(self, chance=0.5):
        return self.random() < chance

    def one(self, *choices):
        return self.choice(choices)

    def mostly(self, **keys):
        """Leaves some of the keys to their defaults."""
        return {key: value for key, value in keys.items() if self.flip(0.7)}

    def sizes(self, **keys):
        """Leaves few to their defaults, which are large."""
        return {key: value for key, value in keys.items() if self.flip(0.92)}

    def flags(self, *keys):
        return self.mostly(**{key: self.flip() for key in keys})

    def factors(self, *keys):
        return self.mostly(**{key: round(self.uniform(0.4, 1.6), 3) for key in keys})

    def epsilon(self):
        return self.one(1e-6, 1e-5, 1e-2)

    def window(self):
        return self.one(3, 9, 17, 70)

    def activation(self):
        return self.choice(ACTIVATIONS)

    def each_of(self, *kinds):
        """A kind for every layer, with enough layers for each kind to have one."""
        types = [*kinds, *self.choices(kinds, k=self.randint(0, 2))]
        self.shuffle(types)
        self.layers = len(types)
        return types

    def tokens(self):
        # The largest vocabulary takes more than one block of the output head.
        made = {"vocab_size": self.one(512, 530) if self.flip(0.9) else 4500, "bos_token_id": 510, "eos_token_id": 511}
        return made | {"pad_token_id": 0} | self.flags("tie_word_embeddings")

    def decoder(self, activation="hidden_act", epsilon="rms_norm_eps"):
        made = self.tokens() | {"num_hidden_layers": self.layers, "hidden_size": self.hidden}
        made |= {"num_attention_heads": self.heads, "num_key_value_heads": self.one(1, 2, self.heads)}
        made |= {"intermediate_size": self.one(24, 37)}
        made |= self.mostly(max_position_embeddings=self.one(12, 96, 512), **{epsilon: self.epsilon()})
        return made | (self.mostly(**{activation: self.activation()}) if activation else {})

    def rope(self, width, kinds=ROPES, share=None):
        kind = self.choice(kinds)
        made = {"rope_type": kind, "rope_theta": self.one(100.0, 1e4, 5e5)}
        if share:
            made["partial_rotary_factor"] = share
        if kind != "default" and not (kind == "longrope" and self.flip()):
            made["factor"] = self.one(1.5, 4.0, 8.0)
        if kind in ("yarn", "llama3", "longrope"):
            made["original_max_position_embeddings"] = self.one(8, 12, 64)
        if kind == "llama3":
            made |= {"low_freq_factor": self.one(0.5, 1.0), "high_freq_factor": self.one(2.0, 4.0)}
        if kind == "yarn":
            scales = [{"mscale": 1.0, "mscale_all_dim": self.one(0.6, 1.0)}, {"mscale_all_dim": 0.7}, {"mscale": 0.7}]
            for extra in [{"beta_fast": 4.0}, {"beta_slow": 0.5}, {"truncate": False}, self.choice(scales)]:
                made |= extra if self.flip() else {}
        if kind == "longrope":
            pairs = int(width * (share or 1)) // 2
            made |= {key: [self.uniform(1, 4) for _ in range(pairs)] for key in ("short_factor", "long_factor")}
        if kind in ("yarn", "longrope") and self.flip(0.3):
            made["attention_factor"] = 1.3
        if kind == "proportional":
            made["partial_rotary_factor"] = 0.5
        return made

    def rotary(self, width, kinds=ROPES, share=None, **more):
        """One setting for all layers: left out, or as version 5 or version 4 spells it."""
        rope = self.rope(width, kinds, share) | more
        if not more and self.flip(0.15):
            return {}
        return {"rope_parameters": rope} if self.flip() else self.as_version_4(rope)

    def as_version_4(self, rope):
        made = {"rope_theta": rope.pop("rope_theta")}
        if "partial_rotary_factor" in rope and rope["rope_type"] != "proportional":
            made["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        if rope == {"rope_type": "default"}:
            return made | self.mostly(rope_scaling=None)
        if self.flip():
            rope["type"] = rope.pop("rope_type")
        return made | {"rope_scaling": rope}

    def heads_and_rotary(self):
        made = self.sizes(head_dim=self.one(self.width, 12))
        # Longrope lists a factor for each pair, so it needs the width.
        return made | self.rotary(made.get("head_dim"), ROPES if made else ["default", "linear", "yarn"])

    def experts(self, count="num_experts"):
        return {count: self.one(4, 5, 8), "num_experts_per_tok": self.randint(1, 3), "moe_intermediate_size": 12}

    def sigmoid_router(self):
        groups = self.one(1, 2, 3, 4)
        size, eligible = self.one(2, 3, 4), self.randint(1, groups)
        made = {"n_routed_experts": groups * size, "n_group": groups, "topk_group": eligible}
        made |= {"num_experts_per_tok": self.randint(1, min(4, size * eligible)), "moe_intermediate_size": 12}
        made |= self.mostly(n_shared_experts=self.one(1, 2), routed_scaling_factor=self.one(0.7, 2.0))
        return made | self.flags("norm_topk_prob")

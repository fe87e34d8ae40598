"""Makes the `deepspeed` fixture in the working directory, with DeepSpeed on three CPU processes. No test runs it."""

import json
import os
import socket
from pathlib import Path

import deepspeed
import torch
import transformers
from deepspeed.comm import torch as backend
from reference import FIXTURES, texts, token_losses

RANKS = 3
CONTEXT = 64
CONFIG = transformers.LlamaConfig(
    vocab_size=500,
    hidden_size=8,
    intermediate_size=11,
    num_hidden_layers=1,
    num_attention_heads=2,
    max_position_embeddings=CONTEXT,
    tie_word_embeddings=True,
    initializer_range=0.5,
    bos_token_id=None,
    eos_token_id=None,
)


def train(stage, documents):
    """Saves two steps on, and returns the whole weights as the engine has them."""
    torch.manual_seed(stage)
    model = transformers.LlamaForCausalLM(CONFIG)
    model.model.layers[0].mlp.up_proj.requires_grad_(False)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [{"params": [weight for weight in trained if weight.dim() == axes]} for axes in (2, 1)]
    settings = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage, "sub_group_size": 1000}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups, lr=0.05), config=settings)
    for step in range(2):
        ids = torch.tensor([documents[step * RANKS + engine.global_rank][:16]])
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
    engine.save_checkpoint(f"stage-{stage}")
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: weight.clone() for name, weight in model.state_dict().items()}


def work(rank, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    # Its faster all-reduce would have to be compiled.
    backend.build_shm_op = lambda: None
    deepspeed.init_distributed("gloo")
    tokenizer = transformers.AutoTokenizer.from_pretrained(FIXTURES / "hf-qwen3")
    documents = [[tokenizer.eos_token_id, *tokenizer.encode(text)] for text in texts("val.jsonl")]
    weights = {stage: train(stage, documents) for stage in (1, 2, 3)}
    if rank == 0:
        expected = {}
        for stage, state in weights.items():
            model = transformers.LlamaForCausalLM(CONFIG).eval()
            model.load_state_dict(state)
            losses = [loss for ids in documents for loss in token_losses(model, ids, CONTEXT)]
            expected[f"stage-{stage}"] = sum(losses) / len(losses)
        CONFIG.save_pretrained(".")
        Path("expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as probe:
        free_port = probe.getsockname()[1]
    torch.multiprocessing.start_processes(work, (free_port,), RANKS, start_method="fork")

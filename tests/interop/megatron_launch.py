"""The flags of the tiny jobs that `megatron_training_job.py` runs."""

import torch

TOKENS = torch.tensor([[3, 17, 5, 29, 11, 2, 23, 7]])
RIG = """--tokenizer-type NullTokenizer --vocab-size 30 --seq-length 8 --micro-batch-size 1 --global-batch-size 8
    --train-iters 100 --lr 0.01 --clip-grad 0 --use-cpu-initialization --distributed-backend gloo
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-swiglu-fusion
    --no-bias-dropout-fusion --no-rope-fusion --no-persist-layer-norm --no-one-logger --attention-dropout 0
    --hidden-dropout 0"""
MODEL = """--hidden-size 16 --ffn-hidden-size 24 --num-attention-heads 4 --group-query-attention --num-query-groups 2
    --max-position-embeddings 8 --swiglu --normalization RMSNorm --position-embedding-type rope --disable-bias-linear
    --make-vocab-size-divisible-by 16 --transformer-impl local"""
UNTIED = "--untie-embeddings-and-output-weights"


def sizes(tp, pp):
    return f"--tensor-model-parallel-size {tp} --pipeline-model-parallel-size {pp}"


def job(folder, name, ranks, flags, more):
    words = [*RIG.split(), *flags.split(), *map(str, more)]
    return {"ranks": ranks, "flags": words, "result": str(folder / f"{name}.pt")}


def loading(folder, name, ranks, flags, more=()):
    return job(folder, name, ranks, flags, ["--load", folder / name, "--exit-on-missing-checkpoint", *more])

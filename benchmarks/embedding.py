"""Embedding over HTTP, beside libraries in process: python -m benchmarks.embedding

Needs sentence-transformers and onnxruntime."""

import base64
import random
import statistics
import time

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

from backends.offline.verify.corpus import BUILT_IN
from backends.runtime.machine import usable_cpus
from tests.support.models import EMBEDDER
from tests.support.server import Server

TEXTS, ROUNDS = 2000, 3
# The default of sentence-transformers, and what suits small caches; the faster one counts.
BATCHES = (32, 8)


def passages():
    """From 3 to 180 words, as many short ones as long ones on a logarithmic scale."""
    draw, words = random.Random(0), BUILT_IN.split()
    lengths = (round(3 * 60 ** draw.random()) for _ in range(TEXTS))
    return [" ".join(draw.choices(words, k=length)) for length in lengths]


def over_http(server, texts):
    reply = server.post("/v1/embeddings", input=texts, encoding_format="base64", truncate=True)
    return np.stack(
        [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in reply["data"]]
    )


def onnx_embedder(library):
    """Sorted by length, so that little is padded."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cpus()
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options
    )

    def embed(texts, batch_size):
        given = library.tokenizer(texts, truncation=True, max_length=library.max_seq_length)[
            "input_ids"
        ]
        order, vectors = np.argsort(list(map(len, given))), np.empty((len(texts), 384), np.float32)
        for chosen in np.array_split(order, len(texts) // batch_size):
            ids = np.array(
                [given[at] + [0] * (len(given[chosen[-1]]) - len(given[at])) for at in chosen]
            )
            inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": 0 * ids}
            vectors[chosen] = (session.run(None, inputs)[0] * (ids > 0)[..., None]).sum(1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def timed(work, *arguments, **options):
    started = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - started


if __name__ == "__main__":
    torch.set_num_threads(usable_cpus())
    texts, library = passages(), SentenceTransformer(EMBEDDER, device="cpu")
    peers = {"sentence-transformers": library.encode, "ONNX Runtime": onnx_embedder(library)}
    with Server(EMBEDDER) as server:
        tokens = server.post("/v1/embeddings", input=texts, truncate=True)["usage"]["total_tokens"]
        print(f"{TEXTS} texts, {tokens} tokens")
        for name, embed in peers.items():
            pairs = []
            for _ in range(ROUNDS):
                ours, seconds = timed(over_http, server, texts)
                runs = [timed(embed, texts, batch_size=size) for size in BATCHES]
                assert all(np.abs(theirs - ours).max() < 0.001 for theirs, _ in runs)
                pairs.append((seconds, min(each for _, each in runs)))
            rates = "  ".join(f"{TEXTS / a:.0f}/{TEXTS / b:.0f}" for a, b in pairs)
            ratio = statistics.median(b / a for a, b in pairs)
            print(f"{rates} texts/s, tidemill/{name}: ratio {ratio:.2f}")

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

TEXTS = 2000
ROUNDS = 3
# The default of sentence-transformers, and what suits small caches; the faster one counts.
BATCHES = (32, 8)


def passages():
    """Return texts of 3 to 180 words, with lengths that are even on a logarithmic scale."""
    rng = random.Random(0)
    words = BUILT_IN.split()
    lengths = (round(3 * 60 ** rng.random()) for _ in range(TEXTS))
    return [" ".join(rng.choices(words, k=length)) for length in lengths]


def over_http(server, texts):
    reply = server.post("/v1/embeddings", input=texts, encoding_format="base64", truncate=True)
    encoded = [item["embedding"] for item in reply["data"]]
    return np.stack([np.frombuffer(base64.b64decode(vector), "<f4") for vector in encoded])


def onnx_embedder(library):
    """Return a function that embeds with ONNX Runtime, sorting by length to pad little."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cpus()
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, options)

    def embed(texts, batch_size):
        encoded = library.tokenizer(texts, truncation=True, max_length=library.max_seq_length)
        prompts = encoded["input_ids"]
        order = np.argsort(list(map(len, prompts)))
        vectors = np.empty((len(texts), 384), np.float32)
        for indexes in np.array_split(order, len(texts) // batch_size):
            batch = [prompts[index] for index in indexes]
            longest = len(batch[-1])
            ids = np.array([prompt + [0] * (longest - len(prompt)) for prompt in batch])
            mask = np.sign(ids)
            inputs = {
                "input_ids": ids,
                "attention_mask": mask,
                "token_type_ids": np.zeros_like(ids),
            }
            hidden = session.run(None, inputs)[0]
            vectors[indexes] = hidden.sum(1, where=mask[..., None] > 0)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def timed(work, *arguments, **options):
    started = time.perf_counter()
    return work(*arguments, **options), time.perf_counter() - started


if __name__ == "__main__":
    torch.set_num_threads(usable_cpus())
    texts = passages()
    library = SentenceTransformer(EMBEDDER, device="cpu")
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
                pairs.append((seconds, min(run_seconds for _, run_seconds in runs)))
            rates = "  ".join(
                f"{TEXTS / our_seconds:.0f}/{TEXTS / peer_seconds:.0f}"
                for our_seconds, peer_seconds in pairs
            )
            ratio = statistics.median(
                peer_seconds / our_seconds for our_seconds, peer_seconds in pairs
            )
            print(f"{rates} texts/s, tidemill/{name}: ratio {ratio:.2f}")

"""Reranking, in the shape that Cohere's and Jina's APIs share."""

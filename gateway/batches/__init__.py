"""Files of requests in OpenAI's batch format, for `run-batch` and for /v1/batches."""

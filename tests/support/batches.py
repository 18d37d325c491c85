"""Files and batches, through the `openai` client."""

import json

from tests.support.server import CHAT, wait_until

_ENDINGS = ("completed", "failed", "expired", "cancelled")


def parrot(pause=0.0, name="polly"):
    """The `[[backends]]` table of a model that repeats a prompt, with a `pause` for each word."""
    return f'[[backends]]\nkind = "parrot"\nserved_model_name = "{name}"\npause = {pause}\n'


def row(number, text=None, **body):
    messages = [{"role": "user", "content": text or f"tide {number}"}]
    body = {"messages": messages} | body
    return {"custom_id": f"row-{number}", "method": "POST", "url": CHAT, "body": body}


def jsonl(rows):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in rows).encode()


def upload(client, content, name="in.jsonl", **fields):
    return client.files.create(file=(name, content), **{"purpose": "batch"} | fields)


def submit(client, rows, endpoint=CHAT, **fields):
    """Start a batch of these rows, or of a file's bytes."""
    file = upload(client, rows if isinstance(rows, bytes) else jsonl(rows))
    fields = {"completion_window": "24h"} | fields
    return client.batches.create(input_file_id=file.id, endpoint=endpoint, **fields)


def ended(client, batch):
    """Wait for a batch's end, and return the batch."""
    wait_until(lambda: client.batches.retrieve(batch.id).status in _ENDINGS, 200)
    return client.batches.retrieve(batch.id)


def answered(client, batch):
    return client.batches.retrieve(batch.id).request_counts.completed


def results(client, file_id):
    lines = client.files.content(file_id).content.splitlines() if file_id else []
    return [json.loads(line) for line in lines]


def texts(client, batch):
    """The `custom_id` and the text of each reply, in the file's order."""
    return [
        (each["custom_id"], each["response"]["body"]["choices"][0]["message"]["content"])
        for each in results(client, batch.output_file_id)
    ]


def echoes(rows):
    """What `texts` gives for a parrot."""
    return [
        (each["custom_id"], each["body"]["messages"][0]["content"].strip() + " ") for each in rows
    ]


def error_codes(client, batch):
    errors = results(client, batch.error_file_id)
    return [(each["custom_id"], each["error"]["code"]) for each in errors]

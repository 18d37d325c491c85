"""What fields mean in one schema alone."""

from typing import Any

_THOUGHT = "The thought of an earlier reply. Many templates show only the latest turn's."
_LABEL = "A label, which changes nothing."

OF_PARTS = {
    "Message": {
        "content": "Text, or a list of parts, which may be pictures. See `ContentPart`.",
        "name": "The speaker's name.",
        **dict.fromkeys(("reasoning", "reasoning_content", "thinking"), _THOUGHT),
    },
    "ContentPart": {
        "type": "`text`, `image_url`, `video_url`, or in an earlier reply `refusal` or `thinking`.",
        "thinking": _THOUGHT,
    },
    "JsonSchema": {"name": _LABEL, "description": "Not shown to the model."},
    "ResponseFormat": {"type": "`json_object` is any object; `json_schema` needs that field."},
    "StructuredOutputs": {
        "json": "Holds the reply to this JSON Schema.",
        "json_object": "Holds the reply to any JSON object.",
        "choice": "The reply is one of these texts.",
    },
    "Reasoning": {"enabled": "Turns thinking on or off.", "exclude": "Leave the thoughts out."},
    "AudioBody": {
        "file": "A recording: WAV, MP3, M4A, FLAC, Ogg or WebM.",
        "language": "The spoken language, such as `en`. Without it, it is detected.",
        "languages": "The languages to detect among.",
        "to_language": "Only `en`, for a translation.",
        "prompt": "Text that guides the spelling and the style.",
        "response_format": "`verbose_json`, `srt` and `vtt` have times.",
        "timestamp_granularities": "With `word`, `verbose_json` also times each word.",
        "include": "With `logprobs`, the reply has the logprob of each token of its text.",
        "temperature": "With 0, a window is sampled only if its greedy text is a loop or unsure.",
    },
    "DetokenizeBody": {"tokens": "Token ids."},
    "GenerateBody": {"text": "The prompt, or a list of prompts."},
    "EmbeddingsBody": {
        "encoding_format": "`base64` packs little-endian float32 values.",
        "prompt_name": "As `input_type`, but refused if the model has no such prompt.",
        "normalize": "Give each vector a length of one, even if the model does not. Never false.",
    },
    "RerankBody": {
        "query": "What the documents are to answer.",
        "documents": "Texts, or objects that hold them.",
        "rank_fields": "The keys of an object that make its text.",
        "top_n": "How many of the best to return.",
        "return_documents": "Repeat each document in its result.",
        "max_tokens_per_doc": "Cut each document to this many tokens.",
    },
    "ResponsesBody": {
        "instructions": "The system prompt.",
        "input": "A text, or the conversation's items.",
        "text": "The format of the reply.",
        "include": "What else the reply is to hold.",
    },
    "CallItem": {"input": "The text that a custom tool was called with."},
    "ResultItem": {"output": "What the tool returned."},
    "ReasoningItem": {
        "summary": "Stands for the thought if there is no `content`.",
        "encrypted_content": "The thought, as an earlier reply encoded it.",
    },
    "ChosenTools": {"mode": "Whether the model may or must call one of them."},
    "ImagePart": {"detail": "`low` makes it smaller, and cheaper."},
    "InputGrammar": {"syntax": "The grammar's language.", "definition": "The grammar."},
    "TextFormat": {"name": _LABEL},
    "MessagesBody": {"stop_sequences": "Texts at which the reply ends."},
    "ClientTool": {
        "input_schema": "A JSON Schema of the input. Calls are held to it.",
        "input_examples": "Inputs to show the model.",
    },
    "DocumentBlock": {"context": "Shown to the model beside the document."},
    "ThinkingBlock": {"thinking": _THOUGHT, "signature": "As the earlier reply gave it."},
    "ThinkingConfig": {"display": "Whether the reply shows the thought."},
    "ToolReferenceBlock": {"tool_name": "A tool that a search has found."},
    "ToolResultBlock": {
        "tool_use_id": "The `id` of the call that it answers.",
        "is_error": "Tells the model that the tool failed.",
    },
    "ToolRule": {"disable_parallel_tool_use": "Allow one call at most."},
    "ToolUseBlock": {"input": "The arguments."},
    "OllamaMessage": {"thinking": _THOUGHT, "tool_name": "The tool whose result this is."},
    "OllamaGenerateBody": {"raw": "Continue the prompt as it is, with no template."},
    "ShowBody": {"name": "The same as `model`."},
}


def _medium(meaning: str) -> dict[str, Any]:
    inner = {"url": {"type": "string"}, "detail": {"type": "string"}}
    shapes = [{"type": "string"}, {"type": "object", "properties": inner}, {"type": "null"}]
    return {"anyOf": shapes, "description": meaning}


# The backend reads these, in all the shapes that clients send, so the model has no such fields.
UNDECLARED = {
    "ContentPart": {
        "image_url": _medium(
            'A picture, for a vision model: `{"url": SOURCE}`, with a data URL or an `http` or '
            '`https` address. `"detail": "low"` makes it smaller, and cheaper.'
        ),
        "video_url": _medium("A video, in the same way."),
    }
}

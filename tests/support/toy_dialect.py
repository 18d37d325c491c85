"""A dialect that is unlike OpenAI's in every way that the seam allows."""

from backends.contract.request import GenerationRequest
from gateway.dialects.dialect import Credential, Dialect, Endpoint, ErrorShape
from gateway.dialects.encoder import Encoder
from gateway.dialects.parsing import ParsedRequest
from gateway.http.described import DescribedRoute, Operation
from gateway.http.fields import WireModel
from gateway.http.framing import JsonLines
from gateway.http.responses import JsonResponse
from gateway.serving.job import Job


class SayBody(WireModel):
    words: str
    flowing: bool = False


def parse_say(body, context):
    job = Job(None, [GenerationRequest([body.words])])
    return ParsedRequest(job, SayEncoder(context.progress), streams=body.flowing)


class SayEncoder(Encoder):
    def whole(self, choices):
        return {"said": choices[0].text}

    def events(self, delta):
        yield {"said": delta.text}


async def greet(request):
    """Say hello."""
    return JsonResponse({"hello": request.path_params["name"]})


SAY = Operation(body=SayBody, example={"words": "low tide"}, summary="Say something.")
DIALECT = Dialect(
    [Endpoint("/toy/say", "say", SAY, parse_say)],
    [DescribedRoute("/toy/greet/{name}", greet, Operation())],
    Credential("toyKey", "X-Toy-Key"),
    ErrorShape(lambda error: {"oops": str(error)}, "Oops", "A mishap.", {"type": "object"}),
    JsonLines(),
)

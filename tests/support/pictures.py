"""Generated images and videos, and the content parts that carry them."""

import base64
import io

import av
from PIL import Image, ImageDraw, ImageFont

SMOL_VLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOL_VLM_COMMIT = "d039ab0d4b9311b617e8ffec1d06c8464364aeb3"


def disc(colour, size=(320, 240)):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), min(size) / 3, colour)
    return image


def lettering(*lines, size=(640, 200)):
    """Line `i` starts at (30, 30 + 80 i)."""
    image = Image.new("RGB", size, "white")
    for index, line in enumerate(lines):
        ImageDraw.Draw(image).text((30, 30 + 80 * index), line, "black", ImageFont.load_default(40))
    return image


def file_of(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def video_of(frames, container="mp4", codec="libx264", rate=10, **options):
    with av.open(buffer := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, rate, options)
        stream.width, stream.height = frames[0].size
        for frame in frames:
            output.mux(stream.encode(av.VideoFrame.from_image(frame)))
        output.mux(stream.encode())
    return buffer.getvalue()


def data_url(data, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def image_part(image, **settings):
    """From an image, a file's bytes or a URL."""
    data = file_of(image) if isinstance(image, Image.Image) else image
    url = data if isinstance(data, str) else data_url(data)
    return {"type": "image_url", "image_url": {"url": url, **settings}}


def video_part(data):
    return {"type": "video_url", "video_url": {"url": data_url(data, "video/mp4")}}


def user(*content):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return {"role": "user", "content": parts}

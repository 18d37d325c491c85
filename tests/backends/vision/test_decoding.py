import contextlib
import io
import random
import signal
import time
from unittest import mock

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from backends.contract.errors import RequestError
from backends.vision.decoding import MediaDecoder
from backends.vision.images import decode_image
from backends.vision.limits import MediaLimits
from backends.vision.video import sample_video
from tests.support.file_server import file_server
from tests.support.pictures import disc, file_of, video_of

PIXELS = 1_000_000


def sample(data, **limits):
    return sample_video(data, MediaLimits(**limits))


def counting(count):
    """Frame `i` shows `i` in binary, as eight stripes."""
    rows = (np.unpackbits(np.uint8([index])).repeat(8) * 255 for index in range(count))
    return [Image.fromarray(np.tile(row, (32, 1))).convert("RGB") for row in rows]


def number_in(frame):
    return int(np.packbits(np.asarray(frame)[16, 4::8, 0] > 127)[0])


@pytest.mark.parametrize(
    ("mode", "colour", "kind", "expected"),
    [
        ("RGBA", (255, 0, 0, 0), "PNG", (255, 255, 255)),
        ("RGBA", (0, 0, 255, 128), "PNG", (127, 127, 255)),
        ("LA", (0, 0), "PNG", (255, 255, 255)),
        ("L", 90, "JPEG", (90, 90, 90)),
        ("I;16", 0x4000, "PNG", (64, 64, 64)),
        ("1", 1, "BMP", (255, 255, 255)),
        ("CMYK", (0, 255, 255, 0), "JPEG", (255, 0, 0)),
        ("CMYK", (255, 0, 255, 0), "TIFF", (0, 255, 0)),
        ("RGB", (0, 0, 255), "WEBP", (0, 0, 255)),
        ("RGB", (0, 0, 255), "AVIF", (0, 0, 255)),
        ("RGB", (0, 0, 255), "GIF", (0, 0, 255)),
    ],
)
def test_every_mode_becomes_rgb(mode, colour, kind, expected):
    image = decode_image(file_of(Image.new(mode, (16, 16), colour), kind), PIXELS)
    assert image.getpixel((8, 8)) == pytest.approx(expected, abs=2)


def test_a_palette_may_be_transparent():
    data = file_of(Image.new("P", (4, 4), 0), "GIF", transparency=0)
    assert decode_image(data, PIXELS).getpixel((0, 0)) == (255, 255, 255)


def test_exif_rotation_is_applied():
    upright, exif = counting(2)[1], Image.Exif()
    exif[0x0112] = 6
    image = decode_image(file_of(upright.rotate(90, expand=True), "JPEG", exif=exif), PIXELS)
    assert (image.size, number_in(image)) == (upright.size, 1)


@pytest.mark.filterwarnings("ignore:.*(EXIF|Truncated|Metadata|TIFF|Skipping tag).*")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_damaged_exif_block_spares_the_pixels(kind):
    picture, exif, seeded = counting(2)[1], Image.Exif(), random.Random(1)
    exif.update({0x0112: 3, 0x010F: "Tidy", 0x011A: 72.0, 0x0132: "2024:02:03 04:05:06"})
    for _ in range(60):
        block = bytearray(exif.tobytes())
        block[seeded.randrange(6, len(block))] = seeded.randrange(14)
        image = decode_image(file_of(picture, kind, exif=bytes(block)), PIXELS)
        assert sorted(image.size) == sorted(picture.size)


def test_size_is_judged_by_the_header():
    header = file_of(Image.new("1", (2000, 2000)))[:60]
    with pytest.raises(RequestError, match="2000 by 2000 exceeds the limit of 1000000 pixels"):
        decode_image(header, PIXELS)
    with pytest.raises(RequestError, match="exceeds the limit of 1000000 pixels"):
        decode_image(file_of(Image.new("1", (15000, 15000)))[:60], PIXELS)


@pytest.mark.parametrize(
    "data", [b"", b"text", file_of(disc("red"))[:400], file_of(disc("red"), "EPS")], ids=len
)
def test_broken_files_are_refused(data):
    with pytest.raises(RequestError, match="broken"):
        decode_image(data, PIXELS)
    with pytest.raises(RequestError, match="broken"):
        sample(data)


@pytest.mark.parametrize(
    ("container", "codec", "options"),
    [
        ("mp4", "libx264", {"g": "12"}),
        ("mp4", "libx264", {"x264-params": "keyint=10:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}),
        ("mov", "mpeg4", {}),
        ("matroska", "libx264", {"g": "250"}),
        ("webm", "libvpx-vp9", {"g": "30"}),
    ],
)
def test_frames_are_sampled_evenly(container, codec, options):
    clip = sample(video_of(counting(121), container, codec, **options))
    assert list(map(number_in, clip.frames)) == list(range(0, 121, 8))
    assert clip.times == pytest.approx([index / 10 for index in range(0, 121, 8)])


@pytest.mark.parametrize("count", [1, 3])
def test_a_short_video_gives_all_its_frames(count):
    assert list(map(number_in, sample(video_of(counting(count))).frames)) == list(range(count))


def test_frames_far_from_any_sample_are_not_decoded():
    with mock.patch("backends.vision.video.time", wraps=time) as clock:
        sample(video_of(counting(250), g="10"), video_frames=3)
    # The clock is read once, then for each packet and for each decoded frame.
    checks = clock.monotonic.call_args_list[1:]
    assert 250 < len(checks) <= 251 + 3 * 10


def test_a_phone_s_rotation_is_applied():
    with av.open(buffer := io.BytesIO(), "w", "mp4") as output:
        stream = output.add_stream("libx264", 10, width=32, height=64)
        stream.set_display_rotation(-90)
        sideways = counting(2)[1].rotate(90, expand=True)
        output.mux(stream.encode(av.VideoFrame.from_image(sideways)))
        output.mux(stream.encode())
    [frame] = sample(buffer.getvalue()).frames
    assert (frame.shape, number_in(frame)) == ((32, 64, 3), 1)


def test_video_limits():
    data = video_of(counting(4))
    for pixels in (2047, 100):
        with pytest.raises(RequestError, match=f"limit of {pixels} pixels"):
            sample(data, pixels=pixels)
    with pytest.raises(RequestError, match=r"limit of 0\.001 seconds"):
        sample(video_of(counting(250)), video_seconds=0.001)


def test_a_playlist_opens_nothing():
    with file_server(video_of(counting(4))) as site:
        url = f"{site.url}/file/a.mp4"
        for playlist in (
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n",
            f"ffconcat version 1.0\nfile '{url}'\n",
        ):
            with pytest.raises(RequestError, match="no MP4"):
                sample(playlist.encode())
        assert not site.seen


def test_a_damaged_video_is_sampled_or_refused():
    original, outcomes = video_of(counting(30)), set()
    for seed in range(60):
        data, chance = bytearray(original), random.Random(seed)
        for _ in range(8):
            data[chance.randrange(len(data))] = chance.randrange(256)
        try:
            outcomes.add(1 <= len(sample(bytes(data)).frames) <= 16)
        except RequestError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_codec_that_crashes_fails_its_own_file_alone():
    picture, others = Image.linear_gradient("L").convert("RGB"), psutil.Process().children()
    slow = file_of(Image.new("RGBA", (6000, 6000)))

    def crash():
        [template] = set(psutil.Process().children()) - set(others)
        for child in template.children():
            child.send_signal(signal.SIGSEGV)

    with contextlib.closing(MediaDecoder(MediaLimits())) as decoder:
        with pytest.raises(RequestError, match="decoding the file failed"):
            decoder.decode("image", slow, crash)
        decoded = decoder.decode("image", file_of(picture), lambda: None)
        np.testing.assert_array_equal(decoded.frames, [np.asarray(picture)])
        video = video_of(counting(20))
        np.testing.assert_equal(
            vars(decoder.decode("video", video, lambda: None)), vars(sample(video))
        )
    assert psutil.Process().children() == others

"""PDFs that real programs write, and the content parts that carry them."""

import base64
import io
from pathlib import Path


def stored(name):
    """ReportLab wrote "form". pypdf encrypted "password" and "no_copying" with AES-256."""
    return (Path(__file__).parent / "pdf_files" / f"{name}.pdf").read_bytes()


def pdf_of(*pages):
    """Have matplotlib write a page for each text, image, list of bars, or tuple of those."""
    import matplotlib
    from matplotlib.backends.backend_pdf import PdfPages
    from matplotlib.figure import Figure

    file = io.BytesIO()
    # A standard font, since embedding one is slow.
    settings = {"pdf.use14corefonts": True, "font.weight": "medium"}
    with matplotlib.rc_context(settings), PdfPages(file, metadata={"CreationDate": None}) as pdf:
        for page in pages:
            figure = Figure(figsize=(4, 3))
            for content in page if isinstance(page, tuple) else [page]:
                if isinstance(content, str):
                    figure.text(0.05, 0.5, content, fontsize=6)
                elif isinstance(content, list):
                    axes = figure.add_axes((0, 0, 1, 1))
                    axes.set_axis_off()
                    axes.bar(range(len(content)), content)
                else:
                    axes = figure.add_axes((0, 0, 1, 1))
                    axes.set_axis_off()
                    axes.imshow(content)
            pdf.savefig(figure)
    return file.getvalue()


def scan_of(*images):
    """Have Pillow write each image as a page of JPEG, as a scanner does."""
    images[0].save(file := io.BytesIO(), "PDF", save_all=True, append_images=images[1:])
    return file.getvalue()


def base64_of(data):
    return base64.b64encode(data).decode()


def pdf_url(data):
    return f"data:application/pdf;base64,{base64_of(data)}"


def pdf_part(pdf, name="tides.pdf", **fields):
    """From a file's bytes or a URL."""
    source = pdf if isinstance(pdf, str) else pdf_url(pdf)
    return {"type": "file", "file": {"filename": name, "file_data": source, **fields}}

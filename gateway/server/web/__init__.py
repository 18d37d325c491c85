"""The web page: plain files in `static`, served as they are."""

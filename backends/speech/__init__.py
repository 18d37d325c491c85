"""Speech to text with Whisper: from an audio file's bytes to segments with their times."""

"""The API that llama.cpp's server has beside OpenAI's."""

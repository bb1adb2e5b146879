"""Import and export of GGUF, the file format of llama.cpp."""

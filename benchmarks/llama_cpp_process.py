"""llama.cpp's side of the cold start: python llama_cpp_process.py FILE.gguf THREAD_COUNT"""

import sys

import llama_cpp

path, thread_count = sys.argv[1:]
llama = llama_cpp.Llama(path, n_threads=int(thread_count), verbose=False)
print(llama("Once upon a time", max_tokens=50, temperature=0)["choices"][0]["text"])

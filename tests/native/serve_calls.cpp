// Runs the library's functions for tests/remote_library.py, where Python itself cannot run.
//
// usage: serve_calls LIBRARY. It prints the instruction sets on a line, and then answers calls. All
// numbers are int64. A call is: a name; buffers; pointers, as (buffer, offset, target buffer,
// target offset). Buffer 0 holds the arguments. The answer is the status and every buffer.
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#if defined(_WIN32)
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#define dlopen(path, flags) LoadLibraryA(path)
#define dlsym GetProcAddress
#else
#include <dlfcn.h>
#endif

using Buffer = std::vector<char>;
using Word = int64_t;

Word read_word() {
  Word word;
  if (std::fread(&word, sizeof word, 1, stdin) != 1) std::exit(0);
  return word;
}

Buffer read_buffer() {
  Buffer buffer(read_word());
  if (std::fread(buffer.data(), 1, buffer.size(), stdin) != buffer.size()) std::exit(1);
  return buffer;
}

int main(int, char** arguments) {
#if defined(_WIN32)
  _setmode(0, _O_BINARY);
  _setmode(1, _O_BINARY);
#endif
  const auto library = dlopen(arguments[1], RTLD_NOW);
  if (!library) return 1;
  const auto isa_name = (const char* (*)(int))dlsym(library, "lowbit_isa_name");
  for (int isa = 0; isa_name(isa); ++isa) std::printf("%s ", isa_name(isa));
  for (std::puts(""); std::fflush(stdout) == 0;) {
    const Buffer name = read_buffer();
    std::vector<Buffer> buffers(read_word());
    for (Buffer& buffer : buffers) buffer = read_buffer();
    for (Word pointers = read_word(); pointers > 0; --pointers) {
      const Word buffer = read_word(), offset = read_word(), target = read_word();
      const char* address = buffers[target].data() + read_word();
      std::memcpy(buffers[buffer].data() + offset, &address, sizeof address);
    }
    // Every argument is an integer or a pointer, and extra ones do no harm.
    Word a[8] = {};
    std::memcpy(a, buffers[0].data(), buffers[0].size());
    using Function = int (*)(Word, Word, Word, Word, Word, Word, Word, Word);
    const Word status =
        ((Function)dlsym(library, name.data()))(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7]);
    std::fwrite(&status, sizeof status, 1, stdout);
    for (const Buffer& buffer : buffers) std::fwrite(buffer.data(), 1, buffer.size(), stdout);
  }
}

// Finds the parts of Triton's gRPC server that it does not export, in the symbol table of its program file.

#include "triton_api.h"

#include <fcntl.h>
#include <link.h>
#include <sys/mman.h>

static void visit_table(const char* file, const ElfW(Shdr)* table, const ElfW(Shdr)* names, Visitor* visit) {
  struct link_map* program;
  if (dlinfo(dlopen(NULL, RTLD_LAZY), RTLD_DI_LINKMAP, &program)) return;
  const ElfW(Sym)* symbol = (const void*)(file + table->sh_offset);
  for (size_t left = table->sh_size / sizeof *symbol; left--; symbol++) {
    const char* name = file + names->sh_offset + symbol->st_name;
    if (symbol->st_shndx != SHN_UNDEF) visit(name, (void*)(program->l_addr + symbol->st_value), symbol->st_size);
  }
}

void visit_symbols(Visitor* visit) {
  int descriptor = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
  if (descriptor < 0) return;
  size_t bytes = lseek(descriptor, 0, SEEK_END);
  char* file = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, descriptor, 0);
  close(descriptor);
  if (file == MAP_FAILED) return;
  const ElfW(Ehdr)* header = (const void*)file;
  const ElfW(Shdr)* sections = (const void*)(file + header->e_shoff);
  if (header->e_shoff + header->e_shnum * sizeof *sections <= bytes)  // some tools cut the sections off
    for (const ElfW(Shdr)* each = sections; each < sections + header->e_shnum; each++)
      if (each->sh_type == SHT_SYMTAB) visit_table(file, each, &sections[each->sh_link], visit);
  munmap(file, bytes);
}

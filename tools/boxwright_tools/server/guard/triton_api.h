// What each part of the guard needs to stand in for a function of Triton's C API.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct Error Error;

// Triton's own function of that name. Its child processes inherit this library, and have none to find.
#define TRITON(name)                                     \
  ({                                                     \
    static _Atomic(__typeof__(name)*) found;             \
    if (!found) found = dlsym(RTLD_NEXT, #name);         \
    (__typeof__(name)*)found;                            \
  })

// In streams.c. Takes the place of Triton's own TRITONSERVER_ServerInferAsync.
__attribute__((visibility("hidden"))) Error* submit_request(void* server, void* request, void* trace);

// In stream_events.c. Call it before Triton starts its gRPC server.
__attribute__((visibility("hidden"))) void watch_stream_handler(void);

// In symbols.c. A program that has been stripped has none to visit.
typedef void Visitor(const char* name, void* address, size_t bytes);
__attribute__((visibility("hidden"))) void visit_symbols(Visitor* visit);

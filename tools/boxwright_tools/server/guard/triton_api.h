// What each part of the guard needs to stand in for a function of Triton's C API.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

// From tritonserver.h, which the wheel does not have.
enum { ERROR_INVALID_ARG = 3, ERROR_UNAVAILABLE = 4, RESPONSE_FINAL = 1 };
typedef struct Error Error;
typedef void Callback(void* subject, uint32_t flags, void* argument);
Error* TRITONSERVER_ErrorNew(int code, const char* message);
void TRITONSERVER_ErrorDelete(Error* error);
Error* TRITONSERVER_ServerInferAsync(void* server, void* request, void* trace);
Error* TRITONSERVER_InferenceRequestSetResponseCallback(void* request, void*, void*, Callback* function, void*);

// Triton's own function of that name. Its child processes inherit this library, and have none to find.
#define TRITON(name)                                     \
  ({                                                     \
    static _Atomic(__typeof__(name)*) found;             \
    if (!found) found = dlsym(RTLD_NEXT, #name);         \
    (__typeof__(name)*)found;                            \
  })

static inline bool succeeds(Error* error) {
  if (error) TRITON(TRITONSERVER_ErrorDelete)(error);
  return !error;
}

static inline Error* refuse(int code, const char* format, ...) {
  char message[512];
  va_list values;
  va_start(values, format);
  vsnprintf(message, sizeof message, format, values);
  va_end(values);
  return TRITON(TRITONSERVER_ErrorNew)(code, message);
}

typedef struct {
  Callback* function;
  void* argument;
} Call;

// What a request's answer is given to.
typedef struct {
  void *allocator, *allocator_argument;
  Call respond;
} Responder;

// Triton handles a request's parts on one thread and in order.
typedef struct {
  void* server;
  const char* model;
  int64_t version, batch;  // only checks.c finds the batch
  size_t bytes;
} Incoming;

#pragma GCC visibility push(hidden)

// In streams.c. Takes the place of Triton's own TRITONSERVER_ServerInferAsync.
Error* submit_request(void* server, void* request, void* trace);

// In intake.c. This is the last step of that.
Error* submit_if_there_is_room(void* server, void* request, void* trace, Responder responder);
extern _Thread_local Incoming incoming;

// In stream_events.c. Call it before Triton starts its gRPC server.
void watch_stream_handler(void);

// In symbols.c. A program that has been stripped has none to visit.
typedef void Visitor(const char* name, void* address, size_t bytes);
void visit_symbols(Visitor* visit);

#pragma GCC visibility pop

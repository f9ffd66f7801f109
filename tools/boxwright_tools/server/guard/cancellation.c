// Lets the steps of an ensemble see that their client has gone, which Triton tells only the ensemble itself.
// Each request outside a sequence gets a number as its correlation id, and the numbers of cancelled ones go
// into the table that boxwright/cancellations.py describes.

#include "triton_api.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>

enum { ENTRIES = 1 << 16, MARK = 0x5B, MARK_SHIFT = 56 };

static _Atomic uint64_t* cancelled_numbers;
static _Atomic uint64_t next_number;

Error* TRITONSERVER_InferenceRequestCorrelationId(void* request, uint64_t* id);
Error* TRITONSERVER_InferenceRequestSetCorrelationId(void* request, uint64_t id);
Error* TRITONSERVER_InferenceRequestFlags(void* request, uint32_t* flags);

Error* TRITONSERVER_ServerOptionsNew(void** options) {
  const char* path = getenv("BOXWRIGHT_CANCELLATIONS");
  int file = path ? open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600) : -1;
  size_t bytes = ENTRIES * sizeof *cancelled_numbers;
  uint64_t start;
  if (file >= 0 && !posix_fallocate(file, 0, bytes) && getrandom(&start, sizeof start, 0) == sizeof start) {
    void* table = mmap(NULL, bytes, PROT_WRITE, MAP_SHARED, file, 0);
    if (table != MAP_FAILED) cancelled_numbers = table;
    next_number = ((uint64_t)MARK << MARK_SHIFT) + (start >> (65 - MARK_SHIFT));
  }
  if (file >= 0) close(file);
  watch_stream_handler();
  return TRITON(TRITONSERVER_ServerOptionsNew)(options);
}

Error* TRITONSERVER_ServerInferAsync(void* server, void* request, void* trace) {
  uint64_t id;
  uint32_t sequence_flags;
  if (cancelled_numbers && succeeds(TRITON(TRITONSERVER_InferenceRequestCorrelationId)(request, &id)) && !id &&
      succeeds(TRITON(TRITONSERVER_InferenceRequestFlags)(request, &sequence_flags)) && !sequence_flags)
    succeeds(TRITON(TRITONSERVER_InferenceRequestSetCorrelationId)(request, next_number++));
  return submit_request(server, request, trace);
}

Error* TRITONSERVER_InferenceRequestCancel(void* request) {
  uint64_t id;
  if (cancelled_numbers && succeeds(TRITON(TRITONSERVER_InferenceRequestCorrelationId)(request, &id)) &&
      id >> MARK_SHIFT == MARK)
    cancelled_numbers[id % ENTRIES] = id;
  return TRITON(TRITONSERVER_InferenceRequestCancel)(request);
}

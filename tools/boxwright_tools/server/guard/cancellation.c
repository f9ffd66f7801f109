// Lets the steps of an ensemble see that their client has gone, which Triton tells only the ensemble itself.
// Each request outside a sequence gets a number as its correlation id, which every step is given. The numbers of
// cancelled ones go into a table that Triton's Python processes inherit (boxwright/serving/cancellations.py).

#include "triton_api.h"

#include <sys/mman.h>

enum { TABLE_ENTRIES = 1 << 16 };
// It tells our numbers from a client's own.
static const uint64_t NUMBERED = UINT64_C(0xB0C5) << 48;

static _Atomic uint64_t* cancelled_numbers;
static _Atomic uint64_t requests_numbered;

void TRITONSERVER_ErrorDelete(Error* error);
Error* TRITONSERVER_InferenceRequestCorrelationId(void* request, uint64_t* id);
Error* TRITONSERVER_InferenceRequestSetCorrelationId(void* request, uint64_t id);
Error* TRITONSERVER_InferenceRequestFlags(void* request, uint32_t* flags);

static bool succeeds(Error* error) {
  if (error) TRITON(TRITONSERVER_ErrorDelete)(error);
  return !error;
}

// Before Triton starts any Python process.
Error* TRITONSERVER_ServerOptionsNew(void** options) {
  size_t bytes = TABLE_ENTRIES * sizeof *cancelled_numbers;
  int file = memfd_create("boxwright-cancellations", 0);
  void* table = ftruncate(file, bytes) ? MAP_FAILED : mmap(NULL, bytes, PROT_WRITE, MAP_SHARED, file, 0);
  if (table != MAP_FAILED) {
    char text[16];
    snprintf(text, sizeof text, "%d", file);
    setenv("BOXWRIGHT_CANCELLATIONS", text, true);
    cancelled_numbers = table;
  }
  return TRITON(TRITONSERVER_ServerOptionsNew)(options);
}

Error* TRITONSERVER_ServerInferAsync(void* server, void* request, void* trace) {
  uint64_t id;
  uint32_t sequence_flags;
  if (succeeds(TRITON(TRITONSERVER_InferenceRequestCorrelationId)(request, &id)) && !id &&
      succeeds(TRITON(TRITONSERVER_InferenceRequestFlags)(request, &sequence_flags)) && !sequence_flags)
    succeeds(TRITON(TRITONSERVER_InferenceRequestSetCorrelationId)(request, NUMBERED + requests_numbered++));
  return TRITON(TRITONSERVER_ServerInferAsync)(server, request, trace);
}

Error* TRITONSERVER_InferenceRequestCancel(void* request) {
  uint64_t id;
  if (cancelled_numbers && succeeds(TRITON(TRITONSERVER_InferenceRequestCorrelationId)(request, &id)) &&
      id >> 48 == NUMBERED >> 48)
    cancelled_numbers[id % TABLE_ENTRIES] = id;
  return TRITON(TRITONSERVER_InferenceRequestCancel)(request);
}

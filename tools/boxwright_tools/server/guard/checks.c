// Stands between Triton's gRPC server and its core, in a few functions of Triton's C API. Each passes the call
// on, unless Triton before 2.59.1 would come to harm; the client then gets INVALID_ARGUMENT.

#include "triton_api.h"

#include <malloc.h>
#include <pthread.h>

// From tritonserver.h, which the wheel does not have.
enum { TYPE_BYTES = 13, BATCH_FIRST_DIM = 2 };

static const int64_t MOST_ELEMENTS = INT64_C(1) << 40;
// Less growth is what ordinary requests use, and would only have to be faulted in again.
static const long ORDINARY_BYTES = 256 << 20;
static const unsigned TRIM_INTERVAL_S = 5;

static long bytes_at_start;  // with CUDA started and the first models loaded

// Triton handles a response's parts on one thread and in order.
static _Thread_local bool output_is_bytes;

Error* TRITONSERVER_ServerModelBatchProperties(void*, const char*, int64_t, uint32_t* flags, void**);

// Triton's products overflow, and it cuts a batch size to 32 bits. So such a shape can pass for one that fits
// its bytes, and the Python stub aborts in making the array, before any code of ours sees it.
Error* TRITONSERVER_InferenceRequestAddInput(
    void* request, const char* name, int datatype, const int64_t* shape, uint64_t rank) {
  int64_t elements = 1;
  for (uint64_t axis = 0; axis < rank; axis++) {
    int64_t side = shape[axis];
    if (side < 0 || side > INT32_MAX || side > MOST_ELEMENTS / elements)
      return refuse(
          ERROR_INVALID_ARG, "input '%.100s' has an impossible shape, with a side of %" PRId64, name, side);
    if (side) elements *= side;  // NumPy refuses a huge shape even if it is empty
  }
  // Triton's Python backend drops an empty batch, and its client waits for ever.
  if (rank && !shape[0]) {
    uint32_t flags;
    Error* error = TRITON(TRITONSERVER_ServerModelBatchProperties)(
        incoming.server, incoming.model, incoming.version, &flags, NULL);
    if (error) return error;
    if (flags & BATCH_FIRST_DIM)
      return refuse(ERROR_INVALID_ARG, "input '%.100s' has an impossible shape, a batch of 0", name);
  }
  incoming.batch = rank && shape[0] ? shape[0] : 1;
  return TRITON(TRITONSERVER_InferenceRequestAddInput)(request, name, datatype, shape, rank);
}

Error* TRITONSERVER_InferenceResponseOutput(
    void* response, uint32_t index, const char** name, int* datatype, const int64_t** shape, uint64_t* rank,
    const void** data, size_t* bytes, int* memory_type, int64_t* memory_id, void** user_data) {
  Error* error = TRITON(TRITONSERVER_InferenceResponseOutput)(
      response, index, name, datatype, shape, rank, data, bytes, memory_type, memory_id, user_data);
  output_is_bytes = !error && *datatype == TYPE_BYTES;
  return error;
}

// While it writes a response, Triton asks this only about an output that is wanted as a classification. It
// would go on to divide by the size of an element, which for BYTES is 0.
Error* TRITONSERVER_ServerModelBatchProperties(
    void* server, const char* model, int64_t version, uint32_t* flags, void** reserved) {
  if (output_is_bytes)
    return refuse(ERROR_INVALID_ARG, "only a model's numeric outputs can be asked for as classifications");
  return TRITON(TRITONSERVER_ServerModelBatchProperties)(server, model, version, flags, reserved);
}

Error* TRITONSERVER_InferenceResponseDelete(void* response) {
  output_is_bytes = false;
  return TRITON(TRITONSERVER_InferenceResponseDelete)(response);
}

static long private_bytes(void) {
  long resident, shared;
  FILE* file = fopen("/proc/self/statm", "re");
  if (!file) return 0;
  bool is_read = fscanf(file, "%*d %ld %ld", &resident, &shared) == 2;
  fclose(file);
  return is_read ? (resident - shared) * getpagesize() : 0;
}

// gRPC receives a request in small pieces, and glibc keeps their memory once they are freed.
static void* give_memory_back(void* unused) {
  for (;;) {
    sleep(TRIM_INTERVAL_S);
    if (private_bytes() > bytes_at_start + ORDINARY_BYTES) malloc_trim(0);
  }
  return unused;
}

Error* TRITONSERVER_ServerNew(void** server, void* options) {
  Error* error = TRITON(TRITONSERVER_ServerNew)(server, options);
  bytes_at_start = private_bytes();
  pthread_t thread;
  if (!pthread_create(&thread, NULL, give_memory_back, NULL)) pthread_detach(thread);
  return error;
}

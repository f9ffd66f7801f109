// The objects in which Triton's gRPC server keeps a stream and each of its requests.

#include "triton_api.h"

#include <pthread.h>

// From tritonserver.h, which the wheel does not have.
enum { RELEASE_ALL = 1, TRANSACTION_DECOUPLED = 2 };

// How the objects of Triton's src/grpc/infer_handler.h begin, from 2.49 to 2.71. `find_state` and
// `handle_event` check that.
enum { STEP_COMPLETE = 1, STEP_ISSUED = 3, STEP_READ = 4, STEP_WRITE_READY = 5, STEP_CANCELLED = 9 };
enum { MOST_STATE_BYTES = 4096, MOST_WRAPPER_BYTES = 256, OWNER_HEAD_BYTES = 16 };

typedef struct {
  void* before[4];
  pthread_mutex_t lock;
  void* queues[33];
  _Atomic int step;
  bool flags[2];
  void* after[2];
  _Atomic bool* ends_on_error;  // as the header `triton_grpc_error` asks
} Stream;

// What the copies of a std::shared_ptr share. The last of them deletes `object`.
typedef struct {
  void* methods;
  int counts[2];
  void* object;
} Owner;

typedef struct {
  void* server;
  uint64_t number;
  Stream* stream;
  Owner* stream_owner;
  _Atomic int step;
  pthread_mutex_t lock;
  void* request;
  Owner* request_owner;
} State;

// These are in streams.c.
#pragma GCC visibility push(hidden)
extern _Atomic bool is_layout_proven;
// Whether this thread is handling a request that has been read, and has not gone into the core.
extern _Thread_local bool is_unsubmitted;
void give_final_callback(Callback* function, State* state, size_t wrapper_bytes);
#pragma GCC visibility pop

// Stands in for the method that handles a stream's events. Triton's C API shows nothing of a state whose request
// is refused before it reaches the core, so such a state is freed from here. This also closes two races between
// a cancellation and an answer.

#include "stream_states.h"

#include <search.h>
#include <sys/mman.h>

// Triton's ModelStreamInferHandler::Process, which has the last parameter from 2.53 on. When it returns false,
// its thread frees the state. No other thread frees one.
typedef bool Process(void* handler, State* state, bool is_ok, bool is_notification);

static struct {
  Process *process, **methods;
  size_t method_count, wrapper_bytes;
  Callback* respond;
  bool is_wrapper_known;
} triton;

// A search tree of the states that have had their read, and have no request in the core.
static _Thread_local void* unsubmitted;

static int compare_addresses(const void* one, const void* other) {
  return ((uintptr_t)one > (uintptr_t)other) - ((uintptr_t)one < (uintptr_t)other);
}

static int by_stream(const void* one, const void* other) {
  return compare_addresses(((const State*)one)->stream, ((const State*)other)->stream);
}

static int by_stream_and_address(const void* one, const void* other) {
  return by_stream(one, other) ?: compare_addresses(one, other);
}

// A stream's first and last states wait for its end as COMPLETE, and a cancellation frees them only if the core
// had their request. At any step but these two, gRPC has an event to come, on which Triton frees the state.
static void free_unsubmitted_beside(const State* sibling) {
  for (State** found; (found = tfind(sibling, &unsubmitted, by_stream));) {
    State* state = *found;
    tdelete(state, &unsubmitted, by_stream_and_address);
    if (state->step == STEP_WRITE_READY || state->step == STEP_COMPLETE)
      give_final_callback(triton.respond, state, triton.wrapper_bytes);
  }
}

// The news of a cancellation comes as an event of the stream's first state. If that state's answer arrives
// just then, it queues an event too, and Triton would free the state on both. So the news sees it unanswered.
static bool process_news(void* handler, State* state, bool is_ok, bool is_notification) {
  pthread_mutex_lock(&state->lock);  // Triton takes it too, but only after the answer can see the news
  bool is_queued = state->step == STEP_CANCELLED;
  if (is_queued) state->step = STEP_ISSUED;
  bool is_kept = triton.process(handler, state, is_ok, is_notification);
  if (is_queued) state->step = STEP_CANCELLED;
  pthread_mutex_unlock(&state->lock);
  return is_kept;
}

// An answer can be written before its callback has returned, which would then write to a freed state.
static void wait_for_callback(State* state) {
  pthread_mutex_lock(&state->lock);
  pthread_mutex_unlock(&state->lock);
}

static bool handle_event(void* handler, State* state, bool is_ok, bool is_notification) {
  // std::make_shared puts a stream inside its owner, so this check follows no pointer.
  bool fits = (uintptr_t)state->stream == (uintptr_t)state->stream_owner + OWNER_HEAD_BYTES;
  int step = state->step;
  is_unsubmitted = fits && step == STEP_READ && state->stream->step == STEP_READ;
  bool is_news = fits && is_layout_proven && (step == STEP_ISSUED || step == STEP_CANCELLED) &&
                 state->stream->step != STEP_CANCELLED;
  bool is_kept = (is_news ? process_news : triton.process)(handler, state, is_ok, is_notification);
  if (!is_kept) tdelete(state, &unsubmitted, by_stream_and_address);
  else if (is_unsubmitted) tsearch(state, &unsubmitted, by_stream_and_address);
  if (fits && state->stream->step == STEP_CANCELLED) free_unsubmitted_beside(state);
  if (fits && is_layout_proven && !is_kept) wait_for_callback(state);
  return is_kept;
}

// These names spell out the parameters' types, so a function that takes others is not found.
#define SCOPE "N6triton6server4grpc"
#define HANDLER SCOPE "23ModelStreamInferHandler"
#define PROCESS                                                                                       \
  "_Z" HANDLER "7ProcessEPNS1_17InferHandlerStateIN4grpc23ServerAsyncReaderWriterIN9inference24Model" \
  "StreamInferResponseENS6_17ModelInferRequestEEES8_S7_EEb"
#define RESPOND "_Z" HANDLER "27StreamInferResponseCompleteEP30TRITONSERVER_InferenceResponsejPv"
#define READ_INPUTS "_Z" SCOPE "16InferGRPCToInputE"

static void note_symbol(const char* name, void* address, size_t bytes) {
  if (!strcmp(name, PROCESS) || !strcmp(name, PROCESS "b")) triton.process = address;
  if (!strcmp(name, RESPOND)) triton.respond = address;
  if (!strcmp(name, "_ZTV" HANDLER "E")) {
    triton.methods = address;
    triton.method_count = bytes / sizeof *triton.methods;
  }
  if (!strncmp(name, READ_INPUTS, strlen(READ_INPUTS))) {  // it lists the regions that a wrapper is there to hold
    triton.wrapper_bytes = strstr(name, "SharedMemoryInfo") ? MOST_WRAPPER_BYTES : 0;
    triton.is_wrapper_known = true;
  }
}

void watch_stream_handler(void) {
  visit_symbols(note_symbol);
  if (!triton.process || !triton.respond || !triton.is_wrapper_known) return;
  for (size_t index = 0; index < triton.method_count; index++) {
    Process** method = &triton.methods[index];
    void* page = (void*)((uintptr_t)method & -(uintptr_t)getpagesize());
    // It stays writable, since some linkers put variables on that page.
    if (*method == triton.process && !mprotect(page, 1, PROT_READ | PROT_WRITE)) *method = handle_event;
  }
}

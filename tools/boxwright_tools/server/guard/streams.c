// Frees what Triton's gRPC server would keep of a stream's requests. It keeps each request, and with it the
// model, in a state that ends when the answer has been written. But a stream's first state lasts as long as
// the stream, and an answer that is waiting its turn when the stream is cancelled is never written.
//
// So the guard deletes a request as soon as it is answered, and leaves the state a ticket in its place. A
// state that is stranded gets its final callback again, on which Triton frees it.
//
// Triton's C API shows nothing of a state whose request is refused before it reaches the core. So the guard
// also stands in for the method that handles a stream's events, and gives such a state that callback there.

#include "triton_api.h"

#include <malloc.h>
#include <pthread.h>
#include <search.h>
#include <sys/mman.h>

// From tritonserver.h, which the wheel does not have.
enum { RESPONSE_FINAL = 1, RELEASE_ALL = 1, TRANSACTION_DECOUPLED = 2 };
typedef void Callback(void* subject, uint32_t flags, void* argument);

// How the objects of Triton's src/grpc/infer_handler.h begin, from 2.49 to 2.71. `find_state` and
// `handle_event` check that.
enum { STEP_COMPLETE = 1, STEP_ISSUED = 3, STEP_READ = 4, STEP_WRITE_READY = 5, STEP_CANCELLED = 9 };
enum { MOST_STATE_BYTES = 4096, MOST_WRAPPER_BYTES = 256, OWNER_HEAD_BYTES = 16 };

typedef struct {
  void* before[4];
  pthread_mutex_t lock;
  void* queues[33];
  _Atomic int step;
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

typedef struct {
  Callback* function;
  void* argument;
} Call;

typedef struct Ticket {
  struct Ticket* next;
  void* request;
  State* state;
  Stream* stream;
  Call release, respond;
  size_t wrapper_bytes;
  _Atomic int calls_left;  // the final one of each kind
  bool is_returned;        // and so the state is gone
  bool is_unsubmitted;     // and so `handle_event` frees the state
} Ticket;

// No request has an odd address, so this bit tells a ticket from one.
enum { TICKET_BIT = 1, SWEEP_INTERVAL_S = 1 };

static pthread_mutex_t tickets_lock = PTHREAD_MUTEX_INITIALIZER;
static Ticket* tickets;
static _Atomic bool is_layout_proven, is_exiting;

// Triton prepares a request on one thread, with the calls below in this order.
static _Thread_local struct {
  bool is_decoupled, is_unsubmitted;
  Call release, respond;
  void *request, *allocator, *allocator_argument;
} prepared;

Error* TRITONSERVER_ServerInferAsync(void* server, void* request, void* trace);

Error* TRITONSERVER_ServerModelTransactionProperties(
    void* server, const char* model, int64_t version, uint32_t* flags, void** reserved) {
  Error* error = TRITON(TRITONSERVER_ServerModelTransactionProperties)(server, model, version, flags, reserved);
  prepared.is_decoupled = !error && *flags & TRANSACTION_DECOUPLED;
  return error;
}

Error* TRITONSERVER_InferenceRequestSetReleaseCallback(void* request, Callback* function, void* argument) {
  prepared.release = (Call){function, argument};
  return TRITON(TRITONSERVER_InferenceRequestSetReleaseCallback)(request, function, argument);
}

Error* TRITONSERVER_InferenceRequestSetResponseCallback(
    void* request, void* allocator, void* allocator_argument, Callback* function, void* argument) {
  prepared.request = request;
  prepared.allocator = allocator;
  prepared.allocator_argument = allocator_argument;
  prepared.respond = (Call){function, argument};
  return TRITON(TRITONSERVER_InferenceRequestSetResponseCallback)(
      request, allocator, allocator_argument, function, argument);
}

Error* TRITONSERVER_InferenceRequestDelete(void* request) {
  if (!((uintptr_t)request & TICKET_BIT)) return TRITON(TRITONSERVER_InferenceRequestDelete)(request);
  pthread_mutex_lock(&tickets_lock);
  ((Ticket*)((uintptr_t)request - TICKET_BIT))->is_returned = true;
  pthread_mutex_unlock(&tickets_lock);
  return NULL;
}

// NULL unless this is a request on a stream, which gets one answer, in a Triton that is laid out as above.
static State* find_state(void* server, void* request) {
  if (prepared.request != request || prepared.is_decoupled || !prepared.respond.argument) return NULL;
  void* first = *(void**)prepared.respond.argument;
  State* state = first == server ? prepared.respond.argument : first;  // from 2.50 on, it has a wrapper
  if ((uintptr_t)prepared.allocator_argument - (uintptr_t)state >= MOST_STATE_BYTES) return NULL;
  bool fits = state->server == server && state->step == STEP_ISSUED && state->request == request &&
              state->request_owner->object == request && state->stream->step == STEP_READ;
  return fits ? state : NULL;
}

static void count_final_call(Ticket* ticket) {
  void* request = ticket->request;  // the sweep may free the ticket as soon as no call is left
  if (!--ticket->calls_left) TRITON(TRITONSERVER_InferenceRequestDelete)(request);
}

// Triton then no longer cancels the request, and so does not wait for a further callback.
static void withdraw_request(State* state) {
  pthread_mutex_lock(&state->lock);
  state->request = NULL;
  pthread_mutex_unlock(&state->lock);
}

static void release(void* request, uint32_t flags, void* argument) {
  Ticket* ticket = argument;
  ticket->release.function(request, flags, ticket->release.argument);
  if (flags & RELEASE_ALL) count_final_call(ticket);
}

static void respond(void* response, uint32_t flags, void* argument) {
  Ticket* ticket = argument;
  if (flags & RESPONSE_FINAL) withdraw_request(ticket->state);
  ticket->respond.function(response, flags, ticket->respond.argument);
  if (flags & RESPONSE_FINAL) count_final_call(ticket);
}

// Triton shuts its queue of events next, and gRPC aborts if a callback then adds to it.
Error* TRITONSERVER_ServerStop(void* server) {
  Error* error = TRITON(TRITONSERVER_ServerStop)(server);
  is_exiting = true;
  return error;
}

static void give_final_callback(Callback* function, State* state, size_t wrapper_bytes) {
  if (is_exiting) return;
  void* argument = state;
  if (wrapper_bytes) {  // Triton deletes the wrapper
    if (!(argument = calloc(1, wrapper_bytes))) return;
    *(State**)argument = state;
  }
  function(NULL, RESPONSE_FINAL, argument);
}

// Once a stream is cancelled, nothing in Triton touches a state of it that is ready to be written. The
// callback moves the state on to another step, so this happens once.
static void free_if_stranded(const Ticket* ticket) {
  if (ticket->stream->step == STEP_CANCELLED && ticket->state->step == STEP_WRITE_READY)
    give_final_callback(ticket->respond.function, ticket->state, ticket->wrapper_bytes);
}

static void* sweep(void* unused) {
  for (;;) {
    sleep(SWEEP_INTERVAL_S);
    pthread_mutex_lock(&tickets_lock);
    for (Ticket **link = &tickets, *ticket; (ticket = *link);) {
      bool is_finished = !ticket->calls_left;
      if (is_finished && ticket->is_returned) {
        *link = ticket->next;
        free(ticket);
        continue;
      }
      if (is_finished && !ticket->is_unsubmitted) free_if_stranded(ticket);
      link = &ticket->next;
    }
    pthread_mutex_unlock(&tickets_lock);
  }
  return unused;
}

static void start_sweeping(void) {
  pthread_t thread;
  if (!pthread_create(&thread, NULL, sweep, NULL)) pthread_detach(thread);
}

static void take_over(Ticket* ticket, State* state) {
  static pthread_once_t sweeping = PTHREAD_ONCE_INIT;
  pthread_once(&sweeping, start_sweeping);
  is_layout_proven = true;
  *ticket = (Ticket){
      .request = state->request,
      .state = state,
      .stream = state->stream,
      .release = prepared.release,
      .respond = prepared.respond,
      .wrapper_bytes = prepared.respond.argument == state ? 0 : malloc_usable_size(prepared.respond.argument),
      .calls_left = 2,
  };
  state->request_owner->object = (void*)((uintptr_t)ticket + TICKET_BIT);
  TRITON(TRITONSERVER_InferenceRequestSetReleaseCallback)(ticket->request, release, ticket);
  TRITON(TRITONSERVER_InferenceRequestSetResponseCallback)(
      ticket->request, prepared.allocator, prepared.allocator_argument, respond, ticket);
  pthread_mutex_lock(&tickets_lock);
  ticket->next = tickets;
  tickets = ticket;
  pthread_mutex_unlock(&tickets_lock);
}

Error* submit_request(void* server, void* request, void* trace) {
  State* state = find_state(server, request);
  prepared.request = NULL;
  Ticket* ticket = state ? malloc(sizeof *ticket) : NULL;
  if (ticket) take_over(ticket, state);
  Error* error = TRITON(TRITONSERVER_ServerInferAsync)(server, request, trace);
  if (!error) prepared.is_unsubmitted = false;
  if (ticket && error) {  // neither callback will come
    ticket->is_unsubmitted = prepared.is_unsubmitted;
    withdraw_request(state);
    count_final_call(ticket);
    count_final_call(ticket);
  }
  return error;
}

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
  prepared.is_unsubmitted = fits && step == STEP_READ && state->stream->step == STEP_READ;
  bool is_news = fits && is_layout_proven && (step == STEP_ISSUED || step == STEP_CANCELLED) &&
                 state->stream->step != STEP_CANCELLED;
  bool is_kept = (is_news ? process_news : triton.process)(handler, state, is_ok, is_notification);
  if (!is_kept) tdelete(state, &unsubmitted, by_stream_and_address);
  else if (prepared.is_unsubmitted) tsearch(state, &unsubmitted, by_stream_and_address);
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

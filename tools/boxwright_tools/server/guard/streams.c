// Frees what Triton's gRPC server would keep of a stream's requests. It keeps each request, and with it the
// model, in a state that ends when the answer has been written. But a stream's first state lasts as long as
// the stream, and an answer that is waiting its turn when the stream is cancelled is never written.
//
// So the guard deletes a request as soon as it is answered, and leaves the state a ticket in its place. A
// state that is stranded gets its final callback again, on which Triton frees it.

#include "stream_states.h"

#include <malloc.h>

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
static _Atomic bool is_exiting;
_Atomic bool is_layout_proven;
_Thread_local bool is_unsubmitted;

// Triton prepares a request on one thread, with the calls below in this order.
static _Thread_local struct {
  bool is_decoupled;
  Call release;
  void* request;
  Responder responder;
} prepared;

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
  prepared.responder = (Responder){allocator, allocator_argument, {function, argument}};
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
  void* argument = prepared.responder.respond.argument;
  if (prepared.request != request || prepared.is_decoupled || !argument) return NULL;
  void* first = *(void**)argument;
  State* state = first == server ? argument : first;  // from 2.50 on, it has a wrapper
  if ((uintptr_t)prepared.responder.allocator_argument - (uintptr_t)state >= MOST_STATE_BYTES) return NULL;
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

void give_final_callback(Callback* function, State* state, size_t wrapper_bytes) {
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
  // Triton would drop the stream's later answers unfreed, and crashes if such a stream is cancelled.
  *state->stream->ends_on_error = false;
  Responder* responder = &prepared.responder;
  *ticket = (Ticket){
      .request = state->request,
      .state = state,
      .stream = state->stream,
      .release = prepared.release,
      .respond = responder->respond,
      .wrapper_bytes = responder->respond.argument == state ? 0 : malloc_usable_size(responder->respond.argument),
      .calls_left = 2,
  };
  state->request_owner->object = (void*)((uintptr_t)ticket + TICKET_BIT);
  TRITON(TRITONSERVER_InferenceRequestSetReleaseCallback)(ticket->request, release, ticket);
  responder->respond = (Call){respond, ticket};
  TRITON(TRITONSERVER_InferenceRequestSetResponseCallback)(
      ticket->request, responder->allocator, responder->allocator_argument, respond, ticket);
  pthread_mutex_lock(&tickets_lock);
  ticket->next = tickets;
  tickets = ticket;
  pthread_mutex_unlock(&tickets_lock);
}

Error* submit_request(void* server, void* request, void* trace) {
  State* state = find_state(server, request);
  if (prepared.request != request) incoming.bytes = 0;  // another thread made it
  prepared.request = NULL;
  Ticket* ticket = state ? malloc(sizeof *ticket) : NULL;
  if (ticket) take_over(ticket, state);
  Error* error = submit_if_there_is_room(server, request, trace, prepared.responder);
  if (!error) is_unsubmitted = false;
  if (ticket && error) {  // neither callback will come
    ticket->is_unsubmitted = is_unsubmitted;
    withdraw_request(state);
    count_final_call(ticket);
    count_final_call(ticket);
  }
  return error;
}

// Turns gRPC requests away before Triton copies their inputs to a front: those that are too large for their model,
// and large ones in an overload. A front takes milliseconds to receive a large request, even one that it then
// refuses. If they come faster than that, Triton's queue grows without bound and little is answered.

#include "triton_api.h"

#include <pthread.h>
#include <time.h>

// From tritonserver.h, which the wheel does not have.
enum { METRIC_COUNTER = 0, PARAMETER_STRING = 0 };
Error* TRITONSERVER_BufferAttributesByteSize(void* attributes, size_t* byte_size);
Error* TRITONSERVER_InferenceResponseError(void* response);
int TRITONSERVER_ErrorCode(Error* error);
void* TRITONSERVER_ParameterNew(const char* name, int type, const void* value);
void TRITONSERVER_ParameterDelete(void* parameter);
Error* TRITONSERVER_MetricFamilyNew(void** family, int kind, const char* name, const char* description);
Error* TRITONSERVER_MetricNew(void** metric, void* family, void** labels, uint64_t label_count);
Error* TRITONSERVER_MetricIncrement(void* metric, double amount);

// Smaller inputs are left to the model, which spares them the reading of a file.
static const size_t HUGE_BYTES = 32 << 20;
// The fronts refuse smaller requests quickly enough.
static const size_t LARGE_BYTES = 256 << 10;
// Until a model refuses a request, it may have this many times its limit unanswered, since it may be keeping up.
enum { CALM_FACTOR = 4 };
// A request counts in its own period and the next, so one that is never answered does not shut the model.
enum { PERIOD_S = 5 };

// A model's large requests that are unanswered.
typedef struct Account {
  struct Account* next;
  void* refusals;  // its metric
  size_t limit, bytes_now, bytes_before;
  time_t period, refused_in;
  char model[];
} Account;

typedef struct {
  Account* account;
  size_t bytes;
  time_t period;
  Call respond;
} Entry;

static pthread_mutex_t accounts_lock = PTHREAD_MUTEX_INITIALIZER;
static Account* accounts;

_Thread_local Incoming incoming;

Error* TRITONSERVER_InferenceRequestNew(void** request, void* server, const char* model, int64_t version) {
  incoming = (Incoming){.server = server, .model = model, .version = version};
  return TRITON(TRITONSERVER_InferenceRequestNew)(request, server, model, version);
}

// The file has lines of MODEL KEY BYTES. SIZE_MAX where it has none for this key.
static size_t limit_of(const char* model, const char* key) {
  const char* path = getenv("BOXWRIGHT_GUARD_LIMITS");
  FILE* file = path ? fopen(path, "re") : NULL;
  if (!file) return SIZE_MAX;
  char its_model[256], its_key[256];
  size_t bytes, limit = SIZE_MAX;
  while (fscanf(file, "%255s %255s %zu", its_model, its_key, &bytes) == 3)
    if (!strcmp(its_model, model) && !strcmp(its_key, key)) limit = bytes;
  fclose(file);
  return limit;
}

// The model would refuse it too, but only once it had been copied into a file of /dev/shm that never shrinks.
Error* TRITONSERVER_InferenceRequestAppendInputDataWithBufferAttributes(
    void* request, const char* name, const void* data, void* attributes) {
  size_t bytes;
  Error* error = TRITON(TRITONSERVER_BufferAttributesByteSize)(attributes, &bytes);
  if (error) return error;
  if (bytes > HUGE_BYTES && incoming.batch && bytes / incoming.batch > limit_of(incoming.model, name))
    return refuse(
        ERROR_INVALID_ARG, "input '%.100s' has %zu bytes a picture, more than this model's --max-image-%s allows",
        name, bytes / incoming.batch, strcmp(name, "frame") ? "bytes" : "pixels");
  incoming.bytes += bytes;
  return TRITON(TRITONSERVER_InferenceRequestAppendInputDataWithBufferAttributes)(
      request, name, data, attributes);
}

// The series that boxwright/serving/metrics.py adds to. NULL if Triton has no metrics.
static void* open_refusals(const char* model) {
  static void* family;
  const char *name = "boxwright_refusals_total", *description = "Requests refused, by cause";
  if (!family && !succeeds(TRITON(TRITONSERVER_MetricFamilyNew)(&family, METRIC_COUNTER, name, description)))
    return NULL;
  void *metric = NULL, *labels[] = {
      TRITON(TRITONSERVER_ParameterNew)("model", PARAMETER_STRING, model),
      TRITON(TRITONSERVER_ParameterNew)("cause", PARAMETER_STRING, "overload"),
  };
  succeeds(TRITON(TRITONSERVER_MetricNew)(&metric, family, labels, 2));
  for (int at = 0; at < 2; at++) TRITON(TRITONSERVER_ParameterDelete)(labels[at]);
  return metric;
}

static Account* account_of(const char* model) {
  for (Account* account = accounts; account; account = account->next)
    if (!strcmp(account->model, model)) return account;
  Account* account = calloc(1, sizeof *account + strlen(model) + 1);
  if (!account) return NULL;
  strcpy(account->model, model);
  account->next = accounts;
  return accounts = account;
}

static void keep_up_to_date(Account* account) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  time_t period = now.tv_sec / PERIOD_S + 2;  // so that a new account's 0 is long past
  if (period == account->period) return;
  account->bytes_before = period == account->period + 1 ? account->bytes_now : 0;
  account->bytes_now = 0;
  account->period = period;
  account->limit = limit_of(account->model, "--max-queue-bytes");
}

static Error* enter(Entry* entry) {
  Account* account = entry->account;
  keep_up_to_date(account);
  size_t bytes = account->bytes_now + account->bytes_before;
  bool is_calm = account->period > account->refused_in + 1;
  if (bytes / (is_calm ? CALM_FACTOR : 1) < account->limit) {
    account->bytes_now += entry->bytes;
    entry->period = account->period;
    return NULL;
  }
  account->refused_in = account->period;
  if (account->refusals || (account->refusals = open_refusals(account->model)))
    succeeds(TRITON(TRITONSERVER_MetricIncrement)(account->refusals, 1));
  // Clients know an overload by its first words.
  return refuse(
      ERROR_UNAVAILABLE,
      "the model is overloaded: %zu bytes are waiting, which reaches its --max-queue-bytes. Try again later", bytes);
}

static void leave(Entry* entry, bool was_refused) {
  pthread_mutex_lock(&accounts_lock);
  Account* account = entry->account;
  if (entry->period == account->period) account->bytes_now -= entry->bytes;
  else if (entry->period + 1 == account->period) account->bytes_before -= entry->bytes;
  if (was_refused) account->refused_in = account->period;
  pthread_mutex_unlock(&accounts_lock);
  free(entry);
}

// It leaves before its client hears, who may send the next at once.
static void respond(void* response, uint32_t flags, void* argument) {
  Call call = ((Entry*)argument)->respond;
  if (flags & RESPONSE_FINAL) {
    Error* error = response ? TRITON(TRITONSERVER_InferenceResponseError)(response) : NULL;
    leave(argument, error && TRITON(TRITONSERVER_ErrorCode)(error) == ERROR_UNAVAILABLE);
    succeeds(error);
  }
  call.function(response, flags, call.argument);
}

Error* submit_if_there_is_room(void* server, void* request, void* trace, Responder responder) {
  // Only the core frees a trace.
  Entry* entry = incoming.bytes >= LARGE_BYTES && !trace ? malloc(sizeof *entry) : NULL;
  if (!entry) return TRITON(TRITONSERVER_ServerInferAsync)(server, request, trace);
  pthread_mutex_lock(&accounts_lock);
  *entry = (Entry){.account = account_of(incoming.model), .bytes = incoming.bytes, .respond = responder.respond};
  Error* error = entry->account ? enter(entry) : refuse(ERROR_UNAVAILABLE, "the server is out of memory");
  pthread_mutex_unlock(&accounts_lock);
  if (error) {
    free(entry);
    return error;
  }
  TRITON(TRITONSERVER_InferenceRequestSetResponseCallback)(
      request, responder.allocator, responder.allocator_argument, respond, entry);
  if ((error = TRITON(TRITONSERVER_ServerInferAsync)(server, request, trace))) leave(entry, false);
  return error;
}

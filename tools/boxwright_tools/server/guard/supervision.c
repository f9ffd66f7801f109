// What `serve` needs of Triton. Without its variables, these functions only pass the call on.

#include "triton_api.h"

#include <getopt.h>

// Any local user can read a command line, but not an environment. So the rule that holds the key which loads
// models is in a variable, and here it takes the place of the command line's, which no request can meet.
int getopt_long(int count, char* const* words, const char* letters, const struct option* options, int* index) {
  int option = TRITON(getopt_long)(count, words, letters, options, index);
  const char *closed = getenv("BOXWRIGHT_CLOSED_RULE"), *keyed = getenv("BOXWRIGHT_KEYED_RULE");
  if (option != -1 && optarg && closed && keyed && !strcmp(optarg, closed)) optarg = (char*)keyed;
  return option;
}

// Triton knows neither which models should be served, nor that a failed load has been made good.
Error* TRITONSERVER_ServerIsReady(void* server, bool* ready) {
  Error* error = TRITON(TRITONSERVER_ServerIsReady)(server, ready);
  const char* sign = getenv("BOXWRIGHT_READY_FILE");
  if (!error && sign && access(sign, F_OK)) *ready = false;
  return error;
}

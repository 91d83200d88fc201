/* The part of LiteRT-LM's C API that the runner and the Android library call: result, name without `litert_lm_`, and
   parameters. It ships with no header, so tests compare this list with the declarations of Google's Python binding.

   A function returns 0 or an error's status, gives its result through its last parameter, and after an error leaves a
   message for its thread. A null handle is such an error, and deleting one does nothing. */
#pragma once
#include <stdbool.h>
#include <stddef.h>

typedef void *Handle;
typedef void (*StreamCallback)(void *data, Handle chunk);

enum { INPUT_TEXT = 0, SAMPLER_TOP_P = 2, LLGUIDANCE = 1 };

/* The release that this header is for, and the version that its C API reports. */
#define RUNTIME_VERSION "0.20.1"
enum { API_MAJOR = 1, API_MINOR = 1 };

#define LITERT_LM_FUNCTIONS(F)                                                                                         \
    F(const char *, get_last_error_message, void)                                                                      \
    F(int, get_api_version, int *major, int *minor, int *patch)                                                        \
    F(int, engine_settings_create, const char *model, const char *backend, const char *, const char *, Handle *)       \
    F(int, engine_settings_set_cache_dir, Handle, const char *)                                                        \
    F(int, engine_settings_set_max_num_tokens, Handle, int)                                                            \
    F(int, engine_settings_set_num_threads, Handle, int)                                                               \
    F(int, engine_settings_enable_benchmark, Handle)                                                                   \
    F(int, engine_settings_set_num_decode_tokens, Handle, int)                                                         \
    F(int, engine_settings_set_gpu_wait_for_weight_uploads, Handle, bool)                                              \
    F(void, engine_settings_delete, Handle)                                                                            \
    F(int, engine_create, Handle settings, Handle *)                                                                   \
    F(void, engine_delete, Handle)                                                                                     \
    F(int, engine_tokenize, Handle, const char *, Handle *)                                                            \
    F(int, tokenize_result_get_tokens, Handle, const int **)                                                           \
    F(int, tokenize_result_get_num_tokens, Handle, size_t *)                                                           \
    F(void, tokenize_result_delete, Handle)                                                                            \
    F(int, engine_detokenize, Handle, const int *, size_t, Handle *)                                                   \
    F(int, detokenize_result_get_string, Handle, const char **)                                                        \
    F(void, detokenize_result_delete, Handle)                                                                          \
    F(int, sampler_params_create, int type, Handle *)                                                                  \
    F(int, sampler_params_set_top_k, Handle, int)                                                                      \
    F(int, sampler_params_set_top_p, Handle, float)                                                                    \
    F(int, sampler_params_set_temperature, Handle, float)                                                              \
    F(int, sampler_params_set_seed, Handle, int)                                                                       \
    F(void, sampler_params_delete, Handle)                                                                             \
    F(int, session_config_create, Handle *)                                                                            \
    F(int, session_config_set_apply_prompt_template, Handle, bool)                                                     \
    F(int, session_config_set_sampler_params, Handle, Handle)                                                          \
    F(void, session_config_delete, Handle)                                                                             \
    F(int, engine_create_session, Handle engine, Handle config, Handle *)                                              \
    F(int, input_data_create, int type, const void *, size_t, Handle *)                                                \
    F(void, input_data_delete, Handle)                                                                                 \
    F(int, session_run_prefill, Handle, const Handle *inputs, size_t)                                                  \
    F(int, session_run_decode_async, Handle, StreamCallback, void *)                                                   \
    F(int, session_get_benchmark_info, Handle, Handle *)                                                               \
    F(int, benchmark_info_get_prefill_token_count_at, Handle, size_t turn, size_t *)                                   \
    F(int, benchmark_info_get_decode_token_count_at, Handle, size_t turn, size_t *)                                    \
    F(int, benchmark_info_get_decode_tokens_per_sec_at, Handle, size_t turn, double *)                                 \
    F(void, benchmark_info_delete, Handle)                                                                             \
    F(void, session_delete, Handle)                                                                                    \
    F(int, conversation_config_create, Handle *)                                                                       \
    F(int, conversation_config_set_session_config, Handle, Handle)                                                     \
    F(int, conversation_config_set_messages, Handle, const char *json)                                                 \
    F(int, conversation_config_set_tools, Handle, const char *json)                                                    \
    F(int, conversation_config_set_prompt_template, Handle, const char *)                                              \
    F(int, conversation_config_set_thinking_config, Handle, Handle)                                                    \
    F(int, conversation_config_set_filter_channel_content_from_kv_cache, Handle, bool)                                 \
    F(int, conversation_config_set_stream_tool_calls, Handle, bool, const char *channel)                               \
    F(int, conversation_config_set_constraint_provider, Handle, int)                                                   \
    F(void, conversation_config_delete, Handle)                                                                        \
    F(int, conversation_create, Handle engine, Handle config, Handle *)                                                \
    F(int, conversation_clone, Handle, Handle *)                                                                       \
    F(int, suppress_tokens_config_create, Handle *)                                                                    \
    F(int, suppress_tokens_config_set_suppress_tokens, Handle, const int *, size_t)                                    \
    F(void, suppress_tokens_config_delete, Handle)                                                                     \
    F(int, repetition_penalty_config_create, Handle *)                                                                 \
    F(int, repetition_penalty_config_set_repetition_penalty, Handle, float)                                            \
    F(int, repetition_penalty_config_set_presence_penalty, Handle, float)                                              \
    F(int, repetition_penalty_config_set_frequency_penalty, Handle, float)                                             \
    F(void, repetition_penalty_config_delete, Handle)                                                                  \
    F(int, thinking_config_create, Handle *)                                                                           \
    F(int, thinking_config_set_enable_thinking, Handle, bool)                                                          \
    F(int, thinking_config_set_thinking_token_budget, Handle, int)                                                     \
    F(void, thinking_config_delete, Handle)                                                                            \
    F(int, conversation_optional_args_create, Handle *)                                                                \
    F(int, conversation_optional_args_set_thinking_config, Handle, Handle)                                             \
    F(int, conversation_optional_args_set_max_output_tokens, Handle, int)                                              \
    F(int, conversation_optional_args_set_constraint, Handle, int type, const char *)                                  \
    F(int, conversation_optional_args_set_suppress_tokens_config, Handle, Handle)                                      \
    F(int, conversation_optional_args_set_repetition_penalty_config, Handle, Handle)                                   \
    F(void, conversation_optional_args_delete, Handle)                                                                 \
    F(int, conversation_send_message_stream, Handle, const char *json, const char *, Handle, StreamCallback, void *)   \
    F(int, conversation_render_message_to_string, Handle, const char *json, const char **)                             \
    F(int, conversation_cancel_process, Handle)                                                                        \
    F(int, conversation_wait_until_done, Handle)                                                                       \
    F(int, conversation_get_token_count, Handle, size_t *)                                                             \
    F(int, conversation_get_benchmark_info, Handle, Handle *)                                                          \
    F(void, conversation_delete, Handle)                                                                               \
    F(int, stream_chunk_get_text, Handle, const char **)                                                               \
    F(int, stream_chunk_get_error, Handle, const char **)                                                              \
    F(int, stream_chunk_is_final, Handle, bool *)

/* The Android library links LiteRT-LM. The runner opens it at run time, so there each name is a pointer that it fills in. */
#ifdef LITERT_LM_AT_RUN_TIME
#define DECLARE(result, name, ...) static result (*litert_lm_##name)(__VA_ARGS__);
#else
#define DECLARE(result, name, ...) result litert_lm_##name(__VA_ARGS__);
#endif
LITERT_LM_FUNCTIONS(DECLARE)

/* Checks the library's version. Call it first: other releases have functions of the same names that take other
   arguments. */
static bool is_known_runtime(void) {
    int major = 0, minor = 0, patch = 0;
    return !litert_lm_get_api_version(&major, &minor, &patch) && major == API_MAJOR && minor == API_MINOR;
}

/* Sets thinking through `set`, which takes a conversation's config or a reply's options. `think` is 1, 0, or -1 for
   the bundle's default. A budget of 0 is no limit. */
static int set_thinking(int (*set)(Handle, Handle), Handle target, int think, int budget) {
    if (think < 0) return 0;
    Handle config = NULL;
    int failed = litert_lm_thinking_config_create(&config) ||
                 litert_lm_thinking_config_set_enable_thinking(config, think) ||
                 litert_lm_thinking_config_set_thinking_token_budget(config, budget ? budget : -1) ||
                 set(target, config);
    litert_lm_thinking_config_delete(config);
    return failed;
}

/* Tokenizes a text. The ids last until `*result` is deleted. */
static int tokens_of(Handle engine, const char *text, const int **ids, size_t *count, Handle *result) {
    return litert_lm_engine_tokenize(engine, text, result) || litert_lm_tokenize_result_get_tokens(*result, ids) ||
           litert_lm_tokenize_result_get_num_tokens(*result, count);
}

/* Detokenizes ids. The text lasts until `*result` is deleted. */
static int text_of(Handle engine, const int *ids, size_t count, const char **text, Handle *result) {
    return litert_lm_engine_detokenize(engine, ids, count, result) ||
           litert_lm_detokenize_result_get_string(*result, text);
}

#define CALL_CHANNEL "mobilize.call" /* as in conversation.py */

/* What is fixed for the life of a conversation. conversation.py describes the fields. */
typedef struct {
    int top_k;
    float top_p, temperature;
    int seed;
    const char *history, *tools; /* JSON arrays, or empty */
    int think;
    const char *template;
    bool constrained, streams_calls;
} ChatSetup;

static int create_conversation(Handle engine, const ChatSetup *setup, Handle *conversation) {
    Handle sampler = NULL, session = NULL, config = NULL;
    int failed =
        litert_lm_sampler_params_create(SAMPLER_TOP_P, &sampler) ||
        litert_lm_sampler_params_set_top_k(sampler, setup->top_k) ||
        litert_lm_sampler_params_set_top_p(sampler, setup->top_p) ||
        litert_lm_sampler_params_set_temperature(sampler, setup->temperature) ||
        litert_lm_sampler_params_set_seed(sampler, setup->seed) || litert_lm_session_config_create(&session) ||
        litert_lm_session_config_set_sampler_params(session, sampler) ||
        litert_lm_conversation_config_create(&config) ||
        litert_lm_conversation_config_set_session_config(config, session) ||
        (*setup->history && litert_lm_conversation_config_set_messages(config, setup->history)) ||
        (*setup->tools && litert_lm_conversation_config_set_tools(config, setup->tools)) ||
        set_thinking(litert_lm_conversation_config_set_thinking_config, config, setup->think, 0) ||
        (*setup->template && (litert_lm_conversation_config_set_prompt_template(config, setup->template) ||
                              litert_lm_conversation_config_set_filter_channel_content_from_kv_cache(config, false))) ||
        (setup->constrained && litert_lm_conversation_config_set_constraint_provider(config, LLGUIDANCE)) ||
        litert_lm_conversation_config_set_stream_tool_calls(config, setup->streams_calls, CALL_CHANNEL) ||
        litert_lm_conversation_create(engine, config, conversation);
    litert_lm_conversation_config_delete(config);
    litert_lm_session_config_delete(session);
    litert_lm_sampler_params_delete(sampler);
    return failed;
}

/* Makes a reply's options. A limit of 0 is no limit. The caller deletes `*options`, even after a failure. */
static int configure_reply(int think, int thought_tokens, int reply_tokens, Handle *options) {
    return litert_lm_conversation_optional_args_create(options) ||
           set_thinking(litert_lm_conversation_optional_args_set_thinking_config, *options, think, thought_tokens) ||
           (reply_tokens && litert_lm_conversation_optional_args_set_max_output_tokens(*options, reply_tokens));
}

static int set_penalties(Handle options, float repetition, float presence, float frequency) {
    if (repetition == 1 && !presence && !frequency) return 0;
    Handle config = NULL;
    int failed = litert_lm_repetition_penalty_config_create(&config) ||
                 litert_lm_repetition_penalty_config_set_repetition_penalty(config, repetition) ||
                 litert_lm_repetition_penalty_config_set_presence_penalty(config, presence) ||
                 litert_lm_repetition_penalty_config_set_frequency_penalty(config, frequency) ||
                 litert_lm_conversation_optional_args_set_repetition_penalty_config(options, config);
    litert_lm_repetition_penalty_config_delete(config);
    return failed;
}

/* Suppresses these tokens in place of those that the bundle lists. */
static int set_suppressed(Handle options, const int *ids, size_t count) {
    Handle config = NULL;
    int failed = litert_lm_suppress_tokens_config_create(&config) ||
                 litert_lm_suppress_tokens_config_set_suppress_tokens(config, ids, count) ||
                 litert_lm_conversation_optional_args_set_suppress_tokens_config(options, config);
    litert_lm_suppress_tokens_config_delete(config);
    return failed;
}

/* Counts the tokens in a conversation's cache, or gives 0 if the conversation has failed. It waits first, because
   after a reply with a thought, the runtime prefills that turn again as the template renders it. */
static size_t count_tokens(Handle conversation) {
    size_t count = 0;
    litert_lm_conversation_wait_until_done(conversation);
    litert_lm_conversation_get_token_count(conversation, &count);
    return count;
}

/* What a stream's callback got. The last chunk of a reply is final or carries an error. */
typedef struct {
    const char *text, *error;
    bool last;
} Chunk;

static Chunk read_chunk(Handle streamed) {
    Chunk chunk = {0};
    litert_lm_stream_chunk_get_error(streamed, &chunk.error);
    if (!chunk.error) litert_lm_stream_chunk_get_text(streamed, &chunk.text);
    litert_lm_stream_chunk_is_final(streamed, &chunk.last);
    chunk.last |= chunk.error != NULL;
    return chunk;
}

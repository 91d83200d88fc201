/* The part of LiteRT-LM's C API that the app calls. The library ships with no header, and its ABI changes between
   releases: these declarations are for 0.18.1. A function that fails returns NULL and leaves a message for its thread. */
#pragma once
#include <stdbool.h>

typedef void *Handle;
typedef void (*StreamCallback)(void *data, Handle chunk);

enum { MODALITY_TEXT = 0, SAMPLER_TOP_P = 2 };

const char *litert_lm_get_last_error_message(void);

Handle litert_lm_loaded_file_create(const char *path);
unsigned litert_lm_loaded_file_max_context_tokens(Handle);
bool litert_lm_loaded_file_supports_thinking(Handle);
bool litert_lm_loaded_file_supports_function_calling(Handle);
int litert_lm_loaded_file_sampler_top_k(Handle);
float litert_lm_loaded_file_sampler_top_p(Handle);
float litert_lm_loaded_file_sampler_temperature(Handle);
int litert_lm_loaded_file_modality_supported_backends(Handle, int modality, int *backends, int capacity);
void litert_lm_loaded_file_delete(Handle);

Handle litert_lm_engine_settings_create(const char *model, const char *backend, const char *, const char *);
void litert_lm_engine_settings_set_cache_dir(Handle, const char *);
void litert_lm_engine_settings_set_max_num_tokens(Handle, int);
void litert_lm_engine_settings_enable_benchmark(Handle);
void litert_lm_engine_settings_delete(Handle);
Handle litert_lm_engine_create(Handle settings);
void litert_lm_engine_delete(Handle);

Handle litert_lm_sampler_params_create(int type);
void litert_lm_sampler_params_set_top_k(Handle, int);
void litert_lm_sampler_params_set_top_p(Handle, float);
void litert_lm_sampler_params_set_temperature(Handle, float);
void litert_lm_sampler_params_set_seed(Handle, int);
void litert_lm_sampler_params_delete(Handle);
Handle litert_lm_session_config_create(void);
void litert_lm_session_config_set_sampler_params(Handle, Handle);
void litert_lm_session_config_delete(Handle);
Handle litert_lm_conversation_config_create(void);
void litert_lm_conversation_config_set_session_config(Handle, Handle);
void litert_lm_conversation_config_set_messages(Handle, const char *json);
void litert_lm_conversation_config_set_tools(Handle, const char *json);
void litert_lm_conversation_config_delete(Handle);
Handle litert_lm_conversation_create(Handle engine, Handle config);
void litert_lm_conversation_delete(Handle);

Handle litert_lm_thinking_config_create(void);
void litert_lm_thinking_config_set_enable_thinking(Handle, bool);
void litert_lm_thinking_config_delete(Handle);
Handle litert_lm_conversation_optional_args_create(void);
void litert_lm_conversation_optional_args_set_thinking_config(Handle, Handle);
void litert_lm_conversation_optional_args_set_max_output_tokens(Handle, int);
void litert_lm_conversation_optional_args_delete(Handle);
int litert_lm_conversation_send_message_stream(Handle, const char *json, const char *context, Handle options,
                                               StreamCallback, void *);
void litert_lm_conversation_cancel_process(Handle);
const char *litert_lm_stream_chunk_get_text(Handle);
const char *litert_lm_stream_chunk_get_error(Handle);
bool litert_lm_stream_chunk_is_final(Handle);

int litert_lm_conversation_get_token_count(Handle);
Handle litert_lm_conversation_get_benchmark_info(Handle);
int litert_lm_benchmark_info_get_num_decode_turns(Handle);
int litert_lm_benchmark_info_get_decode_token_count_at(Handle, int turn);
double litert_lm_benchmark_info_get_decode_tokens_per_sec_at(Handle, int turn);
void litert_lm_benchmark_info_delete(Handle);

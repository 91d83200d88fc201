/* The worker: it drives LiteRT-LM one step at a time, and the host interprets the events.

   A step is a file of fields, each ended by a NUL: a verb, then its arguments. A file that is still arriving has too
   few of them, so it is never run early. Every step ends in a `done` or a `failed` event. */
#define LITERT_LM_AT_RUN_TIME
#include "litert_lm.h"
#include "runner.h"

#define POLL_MS 20
#define MAX_FIELDS 8

static Handle engine, conversation;
static int64_t step_number;
static _Atomic bool streaming;

static int number(const char *field) { return (int)parse_number(field); }

static void mark(const char *kind) {
    Event moment = event(kind);
    emit(&moment);
}

static void say(const char *kind, const char *text) {
    Event message = event(kind);
    put_text(&message, "text", text ? text : "");
    emit(&message);
}

static bool fail(const char *why) {
    say("failed", why);
    return false;
}

static bool runtime_failed(void) { return fail(litert_lm_get_last_error_message()); }

static const char *step_file(const char *suffix) {
    static char name[40];
    char *end = format_number(name, step_number);
    while ((*end++ = *suffix++)) continue;
    return name;
}

/* Runs on the runtime's thread. The last chunk is final or carries an error. */
static void on_chunk(void *unused, Handle chunk) {
    (void)unused;
    const char *error = litert_lm_stream_chunk_get_error(chunk), *text = litert_lm_stream_chunk_get_text(chunk);
    if (!error && text && *text) say("chunk", text);
    if (!error && !litert_lm_stream_chunk_is_final(chunk)) return;
    say("decoded", error);
    streaming = false;
}

/* library PATH */
static bool library(char **field) {
    void *handle = open_library(field[0]);
    if (!handle) return fail(library_error());
#define FIND(result, name, ...) \
    if (!(litert_lm_##name = find_symbol(handle, "litert_lm_" #name))) return fail(library_error());
    LITERT_LM_FUNCTIONS(FIND)
    return true;
}

/* load MODEL CACHE BACKEND THREADS CONTEXT DECODE_TOKENS. Zero leaves a number to the runtime.
   With DECODE_TOKENS, every decode runs that long, whatever stop tokens the model gives. */
static bool load(char **field) {
    int threads = number(field[3]), context = number(field[4]), decode_tokens = number(field[5]);
    Handle settings = litert_lm_engine_settings_create(field[0], field[2], NULL, NULL);
    if (!settings) return runtime_failed();
    litert_lm_engine_settings_set_cache_dir(settings, field[1]);
    if (threads) litert_lm_engine_settings_set_num_threads(settings, threads);
    if (context) litert_lm_engine_settings_set_max_num_tokens(settings, context);
    /* Otherwise the upload would count as part of the first prefill. */
    if (equal(field[2], "gpu")) litert_lm_engine_settings_set_gpu_wait_for_weight_uploads(settings, true);
    if (decode_tokens) {
        litert_lm_engine_settings_enable_benchmark(settings);
        litert_lm_engine_settings_set_num_decode_tokens(settings, decode_tokens);
    }
    if (!(engine = litert_lm_engine_create(settings))) return runtime_failed();
    litert_lm_engine_settings_delete(settings);
    return true;
}

/* The passage, repeated or cut to `count` tokens. */
static Handle make_prompt(const char *passage, size_t count) {
    Handle tokens = litert_lm_engine_tokenize(engine, passage);
    size_t period = tokens ? litert_lm_tokenize_result_get_num_tokens(tokens) : 0;
    if (!period) return NULL;
    const int *source = litert_lm_tokenize_result_get_tokens(tokens);
    int *ids = allocate(count * sizeof *ids);
    for (size_t i = 0; i < count; i++) ids[i] = source[i % period];
    litert_lm_tokenize_result_delete(tokens);
    Handle detokenized = litert_lm_engine_detokenize(engine, ids, count);
    release(ids);
    if (!detokenized) return NULL;
    const char *text = litert_lm_detokenize_result_get_string(detokenized);
    Handle input = litert_lm_input_data_create(INPUT_TEXT, text, length(text));
    litert_lm_detokenize_result_delete(detokenized);
    return input;
}

/* generate PROMPT_TOKENS PASSAGE: one timed prefill and decode, in a new session and with no chat template. */
static bool generate(char **field) {
    Handle input = make_prompt(field[1], (size_t)parse_number(field[0]));
    if (!input) return runtime_failed();
    Handle config = litert_lm_session_config_create();
    litert_lm_session_config_set_apply_prompt_template(config, false);
    Handle session = litert_lm_engine_create_session(engine, config);
    if (!session) return runtime_failed();
    litert_lm_session_config_delete(config);

    mark("prefill");
    if (litert_lm_session_run_prefill(session, &input, 1)) return runtime_failed();
    mark("decode");
    streaming = true;
    if (litert_lm_session_run_decode_async(session, on_chunk, NULL)) return runtime_failed();
    while (streaming) sleep_ms(POLL_MS);

    Handle info = litert_lm_session_get_benchmark_info(session);
    if (!info) return runtime_failed();
    Event counts = event("counts");
    put_number(&counts, "prompt", litert_lm_benchmark_info_get_prefill_token_count_at(info, 0));
    put_number(&counts, "decoded", litert_lm_benchmark_info_get_decode_token_count_at(info, 0));
    emit(&counts);
    litert_lm_benchmark_info_delete(info);
    litert_lm_input_data_delete(input);
    litert_lm_session_delete(session);
    return true;
}

/* converse TOP_K TOP_P TEMPERATURE SEED HISTORY_JSON: start a new conversation. Fractions come in millionths. */
static bool converse(char **field) {
    if (conversation) litert_lm_conversation_delete(conversation);
    float top_p = (float)number(field[1]) / 1e6f, temperature = (float)((double)parse_number(field[2]) / 1e6);
    conversation = create_conversation(engine, field[4], "", number(field[0]), top_p, temperature, number(field[3]));
    return conversation || runtime_failed();
}

/* render MESSAGE_JSON: the text that sending the message would add to the prompt. */
static bool render(char **field) {
    const char *text = litert_lm_conversation_render_message_to_string(conversation, field[0]);
    if (!text) return runtime_failed();
    say("prompt", text);
    return true;
}

/* send MESSAGE_JSON THINK THOUGHT_TOKENS REPLY_TOKENS LIMIT_MS. THINK is 1, 0, or empty for the bundle's default,
   and a limit of zero is none. The reply is cancelled after LIMIT_MS, or when a file N.cancel appears. */
static bool send(char **field) {
    int think = *field[1] ? number(field[1]) : -1, thought_tokens = number(field[2]), reply_tokens = number(field[3]);
    int64_t limit_us = parse_number(field[4]) * 1000, start_us = now_us();
    streaming = true;
    if (!start_reply(conversation, field[0], think, thought_tokens, reply_tokens, on_chunk, 0)) return runtime_failed();
    for (; streaming; sleep_ms(POLL_MS)) { /* A cancel is repeated, because it does nothing before the work begins. */
        bool late = limit_us && now_us() - start_us > limit_us;
        if (late || file_size(step_file(".cancel")) != UNKNOWN) litert_lm_conversation_cancel_process(conversation);
    }
    Event counts = event("counts");
    put_number(&counts, "context", litert_lm_conversation_get_token_count(conversation));
    emit(&counts);
    return true;
}

/* quit: the engine may write its caches as it closes. */
static bool quit(char **field) {
    (void)field;
    if (conversation) litert_lm_conversation_delete(conversation);
    if (engine) litert_lm_engine_delete(engine);
    return true;
}

static const struct {
    const char *name;
    bool (*run)(char **field);
    int arguments;
} VERBS[] = {
    {"library", library, 1}, {"load", load, 6}, {"generate", generate, 2}, {"converse", converse, 5},
    {"render", render, 1},   {"send", send, 5}, {"quit", quit, 0},
};

/* Runs the next step if its file is complete, and returns its verb. */
static const char *try_step(void) {
    int64_t size = file_size(step_file(".step"));
    if (size <= 0) return NULL;
    char *text = allocate((size_t)size), *field[MAX_FIELDS + 1];
    size = read_file(step_file(".step"), text, (size_t)size);
    int count = 0;
    field[0] = text;
    for (int64_t i = 0; i < size && count < MAX_FIELDS; i++) {
        if (!text[i]) field[++count] = text + i + 1;
    }
    const char *verb = NULL;
    for (size_t i = 0; i < sizeof VERBS / sizeof *VERBS; i++) {
        if (count != VERBS[i].arguments + 1 || !equal(field[0], VERBS[i].name)) continue;
        say("step", verb = VERBS[i].name);
        if (VERBS[i].run(field + 1)) mark("done");
    }
    release(text);
    return verb;
}

int work(int64_t idle_s) {
    for (int64_t polls = 1; polls * POLL_MS < idle_s * 1000; polls++) {
        const char *verb = try_step();
        if (verb && equal(verb, "quit")) return 0;
        if (verb) step_number++, polls = 0;
        else if (polls % (500 / POLL_MS) == 0) mark("idle"); /* so that the watcher sees no hang */
        sleep_ms(POLL_MS);
    }
    print_error("mobilize-runner: no step came from the host\n");
    return 3;
}

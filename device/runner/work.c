/* The worker: it drives LiteRT-LM one step at a time, and leaves every judgement to the host.

   A step is a file of fields, each ended by a NUL: a verb, then its arguments. A file that is still arriving has too
   few of them, so it is never taken for whole. Every step ends in a `done` or a `failed` event. */
#include "litert_lm.h"

#define POLL_MS 20
#define MAX_FIELDS 8

static struct {
#define MEMBER(result, name, ...) result (*name)(__VA_ARGS__);
    LITERT_LM_FUNCTIONS(MEMBER)
} lm;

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

static bool runtime_failed(void) { return fail(lm.get_last_error_message()); }

static const char *step_file(const char *suffix) {
    static char name[40];
    char *end = format_number(name, step_number);
    while ((*end++ = *suffix++)) continue;
    return name;
}

/* Runs on the runtime's thread. The last chunk is final or carries an error. */
static void on_chunk(void *unused, Handle chunk) {
    (void)unused;
    const char *error = lm.stream_chunk_get_error(chunk), *text = lm.stream_chunk_get_text(chunk);
    if (!error && text && *text) say("chunk", text);
    if (!error && !lm.stream_chunk_is_final(chunk)) return;
    say("decoded", error);
    streaming = false;
}

/* library PATH */
static bool library(char **field) {
    void *handle = open_library(field[0]);
    if (!handle) return fail(library_error());
#define FIND(result, name, ...) \
    if (!(lm.name = (result(*)(__VA_ARGS__))find_symbol(handle, "litert_lm_" #name))) return fail(library_error());
    LITERT_LM_FUNCTIONS(FIND)
    return true;
}

/* load MODEL CACHE BACKEND THREADS CONTEXT DECODE_TOKENS. Zero leaves a number to the runtime.
   With DECODE_TOKENS, every decode runs that long, whatever stop tokens the model gives. */
static bool load(char **field) {
    int threads = number(field[3]), context = number(field[4]), decode_tokens = number(field[5]);
    Handle settings = lm.engine_settings_create(field[0], field[2], NULL, NULL);
    if (!settings) return runtime_failed();
    lm.engine_settings_set_cache_dir(settings, field[1]);
    if (threads) lm.engine_settings_set_num_threads(settings, threads);
    if (context) lm.engine_settings_set_max_num_tokens(settings, context);
    /* Otherwise the upload would count as part of the first prefill. */
    if (equal(field[2], "gpu")) lm.engine_settings_set_gpu_wait_for_weight_uploads(settings, true);
    if (decode_tokens) {
        lm.engine_settings_enable_benchmark(settings);
        lm.engine_settings_set_num_decode_tokens(settings, decode_tokens);
    }
    if (!(engine = lm.engine_create(settings))) return runtime_failed();
    lm.engine_settings_delete(settings);
    return true;
}

/* The passage, repeated or cut to `count` tokens. */
static Handle make_prompt(const char *passage, size_t count) {
    Handle tokens = lm.engine_tokenize(engine, passage);
    size_t period = tokens ? lm.tokenize_result_get_num_tokens(tokens) : 0;
    if (!period) return NULL;
    const int *source = lm.tokenize_result_get_tokens(tokens);
    int *ids = allocate(count * sizeof *ids);
    for (size_t i = 0; i < count; i++) ids[i] = source[i % period];
    lm.tokenize_result_delete(tokens);
    Handle detokenized = lm.engine_detokenize(engine, ids, count);
    release(ids);
    if (!detokenized) return NULL;
    const char *text = lm.detokenize_result_get_string(detokenized);
    Handle input = lm.input_data_create(INPUT_TEXT, text, length(text));
    lm.detokenize_result_delete(detokenized);
    return input;
}

/* generate PROMPT_TOKENS PASSAGE: one timed prefill and decode, in a new session and with no chat template. */
static bool generate(char **field) {
    Handle input = make_prompt(field[1], (size_t)parse_number(field[0]));
    if (!input) return runtime_failed();
    Handle config = lm.session_config_create();
    lm.session_config_set_apply_prompt_template(config, false);
    Handle session = lm.engine_create_session(engine, config);
    if (!session) return runtime_failed();
    lm.session_config_delete(config);

    mark("prefill");
    if (lm.session_run_prefill(session, &input, 1)) return runtime_failed();
    mark("decode");
    streaming = true;
    if (lm.session_run_decode_async(session, on_chunk, NULL)) return runtime_failed();
    while (streaming) sleep_ms(POLL_MS);

    Handle info = lm.session_get_benchmark_info(session);
    if (!info) return runtime_failed();
    Event counts = event("counts");
    put_number(&counts, "prompt", lm.benchmark_info_get_prefill_token_count_at(info, 0));
    put_number(&counts, "decoded", lm.benchmark_info_get_decode_token_count_at(info, 0));
    emit(&counts);
    lm.benchmark_info_delete(info);
    lm.input_data_delete(input);
    lm.session_delete(session);
    return true;
}

/* converse TOP_K TOP_P TEMPERATURE SEED HISTORY_JSON: start a new conversation. Fractions come in millionths. */
static bool converse(char **field) {
    if (conversation) lm.conversation_delete(conversation);
    Handle sampler = lm.sampler_params_create(SAMPLER_TOP_P);
    lm.sampler_params_set_top_k(sampler, number(field[0]));
    lm.sampler_params_set_top_p(sampler, (float)number(field[1]) / 1e6f);
    lm.sampler_params_set_temperature(sampler, (float)number(field[2]) / 1e6f);
    lm.sampler_params_set_seed(sampler, number(field[3]));
    Handle session = lm.session_config_create(), config = lm.conversation_config_create();
    lm.session_config_set_sampler_params(session, sampler);
    lm.sampler_params_delete(sampler);
    lm.conversation_config_set_session_config(config, session);
    if (*field[4]) lm.conversation_config_set_messages(config, field[4]);
    if (!(conversation = lm.conversation_create(engine, config))) return runtime_failed();
    lm.conversation_config_delete(config);
    lm.session_config_delete(session);
    return true;
}

/* send MESSAGE_JSON THINK THOUGHT_TOKENS REPLY_TOKENS LIMIT_MS. THINK is 1, 0, or empty for the bundle's default,
   and a limit of zero is none. The reply is cancelled after LIMIT_MS, or when a file N.cancel appears. */
static bool send(char **field) {
    Handle options = lm.conversation_optional_args_create();
    if (*field[1]) {
        Handle thinking = lm.thinking_config_create();
        lm.thinking_config_set_enable_thinking(thinking, number(field[1]));
        if (number(field[2])) lm.thinking_config_set_thinking_token_budget(thinking, number(field[2]));
        lm.conversation_optional_args_set_thinking_config(options, thinking);
        lm.thinking_config_delete(thinking);
    }
    if (number(field[3])) lm.conversation_optional_args_set_max_output_tokens(options, number(field[3]));
    int64_t limit_us = parse_number(field[4]) * 1000, start_us = now_us();
    streaming = true;
    if (lm.conversation_send_message_stream(conversation, field[0], "{}", options, on_chunk, NULL)) {
        return runtime_failed();
    }
    for (bool cancelled = false; streaming; sleep_ms(POLL_MS)) {
        bool late = limit_us && now_us() - start_us > limit_us;
        if (cancelled || !(late || file_size(step_file(".cancel")) != UNKNOWN)) continue;
        cancelled = true;
        mark("cancelled");
        lm.conversation_cancel_process(conversation);
    }
    lm.conversation_optional_args_delete(options);
    Event counts = event("counts");
    put_number(&counts, "context", lm.conversation_get_token_count(conversation));
    emit(&counts);
    return true;
}

/* quit: the engine may write its caches as it closes. */
static bool quit(char **field) {
    (void)field;
    if (conversation) lm.conversation_delete(conversation);
    if (engine) lm.engine_delete(engine);
    return true;
}

static const struct {
    const char *name;
    bool (*run)(char **field);
    int arguments;
} VERBS[] = {
    {"library", library, 1},   {"load", load, 6}, {"generate", generate, 2},
    {"converse", converse, 5}, {"send", send, 5}, {"quit", quit, 0},
};

/* Runs the next step if all of it is there, and returns its verb. */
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
        else if (polls % (500 / POLL_MS) == 0) mark("idle"); /* waiting is not hanging */
        sleep_ms(POLL_MS);
    }
    print_error("mobilize-runner: no step came from the host\n");
    return 3;
}

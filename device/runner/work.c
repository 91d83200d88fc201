/* The worker: it drives LiteRT-LM one step at a time, and the host interprets the events.

   Every step begins with a `step` event, and ends in a `done` or a `failed` event. */
#define LITERT_LM_AT_RUN_TIME
#include "litert_lm.h"
#include "runner.h"

#define POLL_MS 20
#define REPLY_POLL_MS 2 /* the step after a reply waits this long at most */
#define SLOTS 8

static Handle engine, conversations[SLOTS];
static _Atomic bool streaming;

static int number(const char *field) { return (int)parse_number(field); }

static float fraction(const char *millionths) { return (float)((double)parse_number(millionths) / 1e6); }

static Handle *slot(const char *field) { return conversations + (unsigned)number(field) % SLOTS; }

/* Numbers, each ended by a comma. Returns how many there are. The caller releases `*list`. */
static size_t numbers(const char *field, int **list) {
    size_t count = 0;
    *list = allocate((length(field) + 1) * sizeof **list);
    for (const char *start = field; *field; field++) {
        if (*field == ',') (*list)[count++] = number(start), start = field + 1;
    }
    return count;
}

static void mark(const char *kind) {
    Event moment = event(kind);
    report(&moment);
}

static void say(const char *kind, const char *text) {
    Event message = event(kind);
    put_text(&message, "text", text ? text : "");
    report(&message);
}

static bool fail(const char *why) {
    say("failed", why);
    return false;
}

static bool runtime_failed(void) { return fail(litert_lm_get_last_error_message()); }

/* The host sends the step that uses a conversation before it knows that one was made. */
static bool is_open(const char *field) { return *slot(field) || fail("the conversation was not opened"); }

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

/* load MODEL CACHE BACKEND THREADS CONTEXT DECODE_TOKENS DRAFTER. Zero leaves a number to the runtime.
   With DECODE_TOKENS, every decode runs that long, whatever stop tokens the model gives. */
static bool load(char **field) {
    int threads = number(field[3]), context = number(field[4]), decode_tokens = number(field[5]);
    Handle settings = litert_lm_engine_settings_create(field[0], field[2], NULL, NULL);
    if (!settings) return runtime_failed();
    litert_lm_engine_settings_set_cache_dir(settings, field[1]);
    /* Loaded later, the drafter would add a file to a weight cache that is sealed by then. */
    litert_lm_engine_settings_set_enable_speculative_decoding(settings, number(field[6]));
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
    litert_lm_session_config_set_enable_speculative_decoding(config, false); /* it would race through a loop */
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
    report(&counts);
    litert_lm_benchmark_info_delete(info);
    litert_lm_input_data_delete(input);
    litert_lm_session_delete(session);
    return true;
}

/* close SLOT. The host chooses a slot for each conversation. */
static bool close_slot(char **field) {
    if (*slot(field[0])) litert_lm_conversation_delete(*slot(field[0]));
    *slot(field[0]) = NULL;
    return true;
}

/* converse SLOT TOP_K TOP_P TEMPERATURE SEED HISTORY_JSON TOOLS_JSON THINK TEMPLATE CONSTRAINED DRAFTS. Fractions come
   in millionths, and THINK is 1, 0, or -1 for the bundle's default. With a TEMPLATE, thoughts stay in the cache. */
static bool converse(char **field) {
    close_slot(field);
    float top_p = fraction(field[2]), temperature = fraction(field[3]);
    int top_k = number(field[1]), seed = number(field[4]);
    Handle config = conversation_config(field[5], field[6], top_k, top_p, temperature, seed, number(field[10]));
    Handle thinking = litert_lm_thinking_config_create();
    litert_lm_thinking_config_set_enable_thinking(thinking, number(field[7]));
    if (number(field[7]) >= 0) litert_lm_conversation_config_set_thinking_config(config, thinking);
    litert_lm_thinking_config_delete(thinking);
    if (*field[8]) {
        litert_lm_conversation_config_set_prompt_template(config, field[8]);
        litert_lm_conversation_config_set_filter_channel_content_from_kv_cache(config, false);
    }
    if (number(field[9])) litert_lm_conversation_config_set_constraint_provider(config, &(int){LLGUIDANCE});
    return (*slot(field[0]) = create_conversation(engine, config)) || runtime_failed();
}

/* clone SLOT ORIGINAL_SLOT */
static bool clone(char **field) {
    close_slot(field);
    if (!is_open(field[1])) return false;
    return (*slot(field[0]) = litert_lm_conversation_clone(*slot(field[1]))) || runtime_failed();
}

/* render SLOT MESSAGE_JSON: the text that sending the message would add to the prompt. */
static bool render(char **field) {
    if (!is_open(field[0])) return false;
    const char *text = litert_lm_conversation_render_message_to_string(*slot(field[0]), field[1]);
    if (!text) return runtime_failed();
    say("text", text);
    return true;
}

/* Runs `step` on each part of a field. A part is ended by the byte 0xFF, which UTF-8 doesn't use. */
static bool for_each_part(char *field, bool (*step)(const char *part)) {
    for (char *part = field, *end = field; *end; end++) {
        if ((unsigned char)*end != 0xFF) continue;
        *end = 0;
        if (!step(part)) return false;
        part = end + 1;
    }
    return true;
}

static bool report_tokens(const char *text) {
    Handle result = litert_lm_engine_tokenize(engine, text);
    if (!result) return runtime_failed();
    Event tokens = event("tokens");
    size_t count = litert_lm_tokenize_result_get_num_tokens(result);
    put_numbers(&tokens, "ids", litert_lm_tokenize_result_get_tokens(result), count);
    report(&tokens);
    litert_lm_tokenize_result_delete(result);
    return true;
}

static bool report_text(const char *listed) {
    int *ids;
    size_t count = numbers(listed, &ids);
    Handle result = litert_lm_engine_detokenize(engine, ids, count);
    release(ids);
    if (!result) return runtime_failed();
    say("text", litert_lm_detokenize_result_get_string(result));
    litert_lm_detokenize_result_delete(result);
    return true;
}

/* tokenize TEXTS */
static bool tokenize(char **field) { return for_each_part(field[0], report_tokens); }

/* detokenize LISTS_OF_IDS */
static bool detokenize(char **field) { return for_each_part(field[0], report_text); }

/* Suppresses the listed tokens, or with a `vocabulary`, all of it but the one listed. */
static void suppress(Handle options, const char *listed, int vocabulary) {
    int *ids;
    size_t count = numbers(listed, &ids);
    if (vocabulary) {
        int allowed = ids[0];
        release(ids);
        ids = allocate((count = (size_t)vocabulary - 1) * sizeof *ids);
        for (int id = 0; id < vocabulary - 1; id++) ids[id] = id + (id >= allowed);
    }
    Handle config = litert_lm_suppress_tokens_config_create();
    litert_lm_suppress_tokens_config_set_suppress_tokens(config, ids, count);
    if (count) litert_lm_conversation_optional_args_set_suppress_tokens_config(options, config);
    litert_lm_suppress_tokens_config_delete(config);
    release(ids);
}

static void penalize(Handle options, float presence, float frequency) {
    Handle config = litert_lm_repetition_penalty_config_create();
    litert_lm_repetition_penalty_config_set_presence_penalty(config, presence);
    litert_lm_repetition_penalty_config_set_frequency_penalty(config, frequency);
    if (presence || frequency) litert_lm_conversation_optional_args_set_repetition_penalty_config(options, config);
    litert_lm_repetition_penalty_config_delete(config);
}

/* send SLOT MESSAGE_JSON THINK THOUGHT_TOKENS REPLY_TOKENS LIMIT_MS CONSTRAINT_TYPE CONSTRAINT IDS VOCABULARY PRESENCE
   FREQUENCY. A limit of zero is none. The reply is cancelled after LIMIT_MS, or when the next step arrives. */
static bool send(char **field) {
    if (!is_open(field[0])) return false;
    Handle conversation = *slot(field[0]);
    int64_t limit_us = parse_number(field[5]) * 1000, start_us = now_us();
    Handle options = reply_options(number(field[2]), number(field[3]), number(field[4]));
    if (number(field[6])) litert_lm_conversation_optional_args_set_constraint(options, number(field[6]), field[7]);
    suppress(options, field[8], number(field[9]));
    penalize(options, fraction(field[10]), fraction(field[11]));
    streaming = true;
    if (!start_reply(conversation, field[1], options, on_chunk, NULL)) return runtime_failed();
    while (streaming) { /* A cancel is repeated, because it does nothing between a prefill and its decoding. */
        if (!step_waits(REPLY_POLL_MS) && !(limit_us && now_us() - start_us > limit_us)) continue;
        litert_lm_conversation_cancel_process(conversation);
        sleep_ms(REPLY_POLL_MS);
    }
    Event counts = event("counts");
    put_number(&counts, "context", litert_lm_conversation_get_token_count(conversation));
    report(&counts);
    return true;
}

/* ping */
static bool ping(char **field) { return field; }

/* quit: the engine may write its caches as it closes. */
static bool quit(char **field) {
    (void)field;
    for (int i = 0; i < SLOTS; i++) {
        if (conversations[i]) litert_lm_conversation_delete(conversations[i]);
    }
    if (engine) litert_lm_engine_delete(engine);
    return true;
}

static const struct {
    const char *name;
    bool (*run)(char **field);
    int arguments;
} VERBS[] = {
    {"library", library, 1},       {"load", load, 7},        {"generate", generate, 2}, {"converse", converse, 11},
    {"clone", clone, 2},           {"close", close_slot, 1}, {"render", render, 2},     {"tokenize", tokenize, 1},
    {"detokenize", detokenize, 1}, {"send", send, 12},       {"ping", ping, 0},         {"quit", quit, 0},
};

static bool run_step(char **field, int count) {
    say("step", field[0]);
    for (size_t i = 0; i < sizeof VERBS / sizeof *VERBS; i++) {
        if (count == VERBS[i].arguments + 1 && equal(field[0], VERBS[i].name)) return VERBS[i].run(field + 1);
    }
    return fail("the runner has no such step");
}

int work(int64_t idle_s) {
    for (int64_t waits = 0; waits < idle_s * 2; waits++) {
        rest();
        if (!step_waits(500)) continue;
        char *field[MAX_FIELDS];
        int count = take_step(field);
        if (count && run_step(field, count)) mark("done");
        if (!count || equal(field[0], "quit")) return 0;
        waits = -1;
    }
    print_error("mobilize-runner: no step came from the host\n");
    return 3;
}

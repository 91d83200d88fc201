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

/* Parses numbers that are each ended by a comma. Returns how many there are. The caller releases `*list`. */
static size_t numbers(const char *field, int **list) {
    size_t count = 0;
    *list = allocate((length(field) + 1) * sizeof **list);
    for (const char *start = field; *field; field++) {
        if (*field != ',') continue;
        (*list)[count++] = number(start);
        start = field + 1;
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

static bool succeeded(int failed) { return !failed || runtime_failed(); }

/* Fails the step if its slot is empty. The host sends a step without waiting to learn that `converse` succeeded. */
static bool is_open(const char *field) { return *slot(field) || fail("the conversation was not opened"); }

/* Reports a chunk of a reply. The runtime calls it on its own thread. */
static void on_chunk(void *unused, Handle streamed) {
    (void)unused;
    Chunk chunk = read_chunk(streamed);
    if (chunk.text && *chunk.text) say("chunk", chunk.text);
    if (!chunk.last) return;
    say("decoded", chunk.error);
    streaming = false;
}

/* library PATH */
static bool library(char **field) {
    void *handle = open_library(field[0]);
    if (!handle) return fail(library_error());
    litert_lm_get_api_version = find_symbol(handle, "litert_lm_get_api_version");
    if (!litert_lm_get_api_version || !is_known_runtime()) return fail("this is not LiteRT-LM " RUNTIME_VERSION);
#define FIND(result, name, ...) \
    if (!(litert_lm_##name = find_symbol(handle, "litert_lm_" #name))) return fail(library_error());
    LITERT_LM_FUNCTIONS(FIND)
    return true;
}

/* load MODEL CACHE BACKEND THREADS CONTEXT DECODE_TOKENS. A zero leaves that number to the runtime.
   If DECODE_TOKENS is positive, every reply is that long, whatever stop tokens the model gives. If it is -1, replies
   end as usual, and the runtime counts their tokens. */
static bool load(char **field) {
    int threads = number(field[3]), context = number(field[4]), decode_tokens = number(field[5]);
    Handle settings = NULL;
    int failed =
        litert_lm_engine_settings_create(field[0], field[2], NULL, NULL, &settings) ||
        litert_lm_engine_settings_set_cache_dir(settings, field[1]) ||
        (threads && litert_lm_engine_settings_set_num_threads(settings, threads)) ||
        (context && litert_lm_engine_settings_set_max_num_tokens(settings, context)) ||
        /* Wait for the weights to reach the GPU, or their upload would count as part of the first prefill. */
        (equal(field[2], "gpu") && litert_lm_engine_settings_set_gpu_wait_for_weight_uploads(settings, true)) ||
        (decode_tokens && litert_lm_engine_settings_enable_benchmark(settings)) ||
        (decode_tokens > 0 && litert_lm_engine_settings_set_num_decode_tokens(settings, decode_tokens)) ||
        litert_lm_engine_create(settings, &engine);
    litert_lm_engine_settings_delete(settings);
    return succeeded(failed);
}

/* Makes a prompt of `count` tokens by repeating or cutting the passage. */
static int make_prompt(const char *passage, size_t count, Handle *input) {
    Handle tokenized = NULL, detokenized = NULL;
    const int *source;
    const char *text;
    size_t period;
    int *ids = allocate(count * sizeof *ids);
    int failed = tokens_of(engine, passage, &source, &period, &tokenized) || !period;
    for (size_t i = 0; !failed && i < count; i++) ids[i] = source[i % period];
    failed = failed || text_of(engine, ids, count, &text, &detokenized) ||
             litert_lm_input_data_create(INPUT_TEXT, text, length(text), input);
    litert_lm_detokenize_result_delete(detokenized);
    litert_lm_tokenize_result_delete(tokenized);
    release(ids);
    return failed;
}

/* Reports `counts`, with the tokens of the first prompt and reply and the time of its decoding added from `info`,
   which it deletes. */
static void report_counts(Event counts, Handle info) {
    size_t prompt = 0, decoded = 0; /* a decode that failed has no count, and its `decoded` event says why */
    double speed = 0;
    litert_lm_benchmark_info_get_prefill_token_count_at(info, 0, &prompt);
    litert_lm_benchmark_info_get_decode_token_count_at(info, 0, &decoded);
    litert_lm_benchmark_info_get_decode_tokens_per_sec_at(info, 0, &speed);
    litert_lm_benchmark_info_delete(info);
    put_number(&counts, "prompt", (int64_t)prompt);
    put_number(&counts, "decoded", (int64_t)decoded);
    put_number(&counts, "decode_us", speed > 0 ? (int64_t)((double)decoded / speed * 1e6) : 0);
    report(&counts);
}

/* generate PROMPT_TOKENS PASSAGE: one timed prefill and decode, in a new session and with no chat template. */
static bool generate(char **field) {
    Handle input = NULL, config = NULL, session = NULL, info = NULL;
    if (make_prompt(field[1], (size_t)parse_number(field[0]), &input) || litert_lm_session_config_create(&config) ||
        litert_lm_session_config_set_apply_prompt_template(config, false) ||
        litert_lm_engine_create_session(engine, config, &session)) {
        return runtime_failed();
    }
    litert_lm_session_config_delete(config);

    mark("prefill");
    if (litert_lm_session_run_prefill(session, &input, 1)) return runtime_failed();
    mark("decode");
    streaming = true;
    if (litert_lm_session_run_decode_async(session, on_chunk, NULL)) return runtime_failed();
    while (streaming) sleep_ms(POLL_MS);

    if (litert_lm_session_get_benchmark_info(session, &info)) return runtime_failed();
    report_counts(event("counts"), info);
    litert_lm_input_data_delete(input);
    litert_lm_session_delete(session);
    return true;
}

/* drain MS PROMPT_TOKENS PASSAGE: repeats `generate` until this time has passed. */
static bool drain(char **field) {
    for (int64_t end_us = now_us() + parse_number(field[0]) * 1000; now_us() < end_us;) {
        if (!generate(field + 1)) return false;
    }
    return true;
}

/* sleep MS. It reports now and then, so that it doesn't count as a hang. */
static bool sleep_through(char **field) {
    for (int64_t end_us = now_us() + parse_number(field[0]) * 1000; now_us() < end_us; sleep_ms(250)) mark("asleep");
    return true;
}

/* close SLOT. The host chooses a slot for each conversation. */
static bool close_slot(char **field) {
    if (*slot(field[0])) litert_lm_conversation_delete(*slot(field[0]));
    *slot(field[0]) = NULL;
    return true;
}

/* converse SLOT TOP_K TOP_P TEMPERATURE SEED HISTORY_JSON TOOLS_JSON THINK TEMPLATE CONSTRAINED STREAMS_CALLS.
   Fractions come in millionths, and THINK is 1, 0, or -1 for the bundle's default. A TEMPLATE replaces the bundle's,
   and keeps the runtime from taking thoughts back out of the cache. */
static bool converse(char **field) {
    close_slot(field);
    ChatSetup setup = {
        number(field[1]), fraction(field[2]), fraction(field[3]), number(field[4]), field[5],
        field[6],         number(field[7]),   field[8],           number(field[9]), number(field[10]),
    };
    return succeeded(create_conversation(engine, &setup, slot(field[0])));
}

/* clone SLOT ORIGINAL_SLOT */
static bool clone(char **field) {
    close_slot(field);
    return is_open(field[1]) && succeeded(litert_lm_conversation_clone(*slot(field[1]), slot(field[0])));
}

/* render SLOT MESSAGE_JSON: the text that sending the message would add to the prompt. */
static bool render(char **field) {
    const char *text;
    if (!is_open(field[0])) return false;
    if (litert_lm_conversation_render_message_to_string(*slot(field[0]), field[1], &text)) return runtime_failed();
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
    Handle result = NULL;
    const int *ids;
    size_t count;
    if (tokens_of(engine, text, &ids, &count, &result)) return runtime_failed();
    Event tokens = event("tokens");
    put_numbers(&tokens, "ids", ids, count);
    report(&tokens);
    litert_lm_tokenize_result_delete(result);
    return true;
}

static bool report_text(const char *listed) {
    Handle result = NULL;
    const char *text;
    int *ids;
    size_t count = numbers(listed, &ids);
    int failed = text_of(engine, ids, count, &text, &result);
    release(ids);
    if (failed) return runtime_failed();
    say("text", text);
    litert_lm_detokenize_result_delete(result);
    return true;
}

/* tokenize TEXTS */
static bool tokenize(char **field) { return for_each_part(field[0], report_tokens); }

/* detokenize LISTS_OF_IDS */
static bool detokenize(char **field) { return for_each_part(field[0], report_text); }

/* Suppresses the listed tokens. If `vocabulary` is set, it instead suppresses every id below that but the one listed,
   which forces that token. A list of "-" keeps the bundle's own. */
static int suppress(Handle options, const char *listed, int vocabulary) {
    if (equal(listed, "-")) return 0;
    int *ids;
    size_t count = numbers(listed, &ids);
    if (vocabulary) {
        int allowed = ids[0];
        release(ids);
        count = (size_t)vocabulary - 1;
        ids = allocate(count * sizeof *ids);
        for (int id = 0; id < vocabulary - 1; id++) ids[id] = id + (id >= allowed);
    }
    int failed = set_suppressed(options, ids, count);
    release(ids);
    return failed;
}

/* send SLOT MESSAGE_JSON THINK THOUGHT_TOKENS REPLY_TOKENS LIMIT_MS CONSTRAINT_TYPE CONSTRAINT IDS VOCABULARY
   REPETITION PRESENCE FREQUENCY. A limit of zero is none. The reply is cancelled after LIMIT_MS, or when the next step
   arrives. */
static bool send(char **field) {
    if (!is_open(field[0])) return false;
    Handle conversation = *slot(field[0]), options = NULL;
    int64_t limit_us = parse_number(field[5]) * 1000;
    int64_t start_us = now_us();
    int constraint = number(field[6]);
    streaming = true;
    int failed = configure_reply(number(field[2]), number(field[3]), number(field[4]), &options) ||
                 (constraint && litert_lm_conversation_optional_args_set_constraint(options, constraint, field[7])) ||
                 suppress(options, field[8], number(field[9])) ||
                 set_penalties(options, fraction(field[10]), fraction(field[11]), fraction(field[12])) ||
                 litert_lm_conversation_send_message_stream(conversation, field[1], "{}", options, on_chunk, NULL);
    litert_lm_conversation_optional_args_delete(options);
    if (failed) return runtime_failed();
    while (streaming) { /* A cancel is repeated, because it does nothing between a prefill and its decoding. */
        if (!step_waits(REPLY_POLL_MS) && !(limit_us && now_us() - start_us > limit_us)) continue;
        litert_lm_conversation_cancel_process(conversation);
        sleep_ms(REPLY_POLL_MS);
    }
    size_t tokens = count_tokens(conversation);
    Handle info = NULL; /* there is none, and the counts stay 0, if `load` had no DECODE_TOKENS */
    litert_lm_conversation_get_benchmark_info(conversation, &info);
    Event counts = event("counts");
    put_number(&counts, "context", (int64_t)tokens);
    report_counts(counts, info);
    return true;
}

/* ping: does nothing, which shows the host that the worker is alive. */
static bool ping(char **field) { return field; }

/* quit: closes the engine, which may still have caches to write. */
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
    {"library", library, 1},       {"load", load, 6},        {"generate", generate, 2}, {"converse", converse, 11},
    {"clone", clone, 2},           {"close", close_slot, 1}, {"render", render, 2},     {"tokenize", tokenize, 1},
    {"detokenize", detokenize, 1}, {"send", send, 13},       {"ping", ping, 0},         {"quit", quit, 0},
    {"drain", drain, 3},           {"sleep", sleep_through, 1},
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

/* The native methods of LiteRtLm.java.

   Text crosses as byte arrays of UTF-8, because JNI's own strings are in a modified UTF-8 that breaks emoji. Arrays
   from Java end in a NUL. Nothing here calls the C library. */
#include <jni.h>

#include "litert_lm.h"

#define NATIVE(result, name, ...) \
    JNIEXPORT result JNICALL Java_mobilize_chat_engine_LiteRtLm_##name(JNIEnv *env, jclass type, ##__VA_ARGS__)

static JavaVM *vm;
static jclass binding;
static jmethodID deliver;

JNIEXPORT jint JNICALL JNI_OnLoad(JavaVM *loading, void *reserved) {
    JNIEnv *env;
    vm = loading;
    if (!is_known_runtime()) return JNI_ERR;
    if ((*vm)->GetEnv(vm, (void **)&env, JNI_VERSION_1_6) != JNI_OK) return JNI_ERR;
    /* Looked up now, because the runtime's threads have no class loader that knows the app. */
    jclass found = (*env)->FindClass(env, "mobilize/chat/engine/LiteRtLm");
    if (!found) return JNI_ERR;
    binding = (*env)->NewGlobalRef(env, found);
    deliver = (*env)->GetStaticMethodID(env, binding, "deliver", "(J[B[BZ)V");
    return deliver ? JNI_VERSION_1_6 : JNI_ERR;
}

static const char *borrow(JNIEnv *env, jbyteArray text) {
    return (const char *)(*env)->GetByteArrayElements(env, text, NULL);
}

static void give_back(JNIEnv *env, jbyteArray text, const char *borrowed) {
    (*env)->ReleaseByteArrayElements(env, text, (jbyte *)borrowed, JNI_ABORT);
}

static jbyteArray to_bytes(JNIEnv *env, const char *text) {
    if (!text) return NULL;
    jsize length = 0;
    while (text[length]) length++;
    jbyteArray bytes = (*env)->NewByteArray(env, length);
    if (bytes) (*env)->SetByteArrayRegion(env, bytes, 0, length, (const jbyte *)text);
    return bytes;
}

static jdoubleArray to_doubles(JNIEnv *env, const jdouble *values, jsize count) {
    jdoubleArray doubles = (*env)->NewDoubleArray(env, count);
    if (doubles) (*env)->SetDoubleArrayRegion(env, doubles, 0, count, values);
    return doubles;
}

NATIVE(jbyteArray, lastError) { return to_bytes(env, litert_lm_get_last_error_message()); }

NATIVE(jdoubleArray, describe, jbyteArray path) {
    const char *name = borrow(env, path);
    Handle file = NULL;
    int failed = litert_lm_loaded_file_create(name, &file);
    give_back(env, path, name);
    if (failed) return NULL;
    /* A fact that the bundle doesn't state is an error, and stays 0. */
    unsigned context = 0;
    bool thinks = false, calls_tools = false;
    int top_k = 0, backends[3] = {0};
    float top_p = 0, temperature = 0;
    size_t count;
    litert_lm_loaded_file_max_context_tokens(file, &context);
    litert_lm_loaded_file_supports_thinking(file, &thinks);
    litert_lm_loaded_file_supports_function_calling(file, &calls_tools);
    litert_lm_loaded_file_sampler_top_k(file, &top_k);
    litert_lm_loaded_file_sampler_top_p(file, &top_p);
    litert_lm_loaded_file_sampler_temperature(file, &temperature);
    litert_lm_loaded_file_modality_supported_backends(file, MODALITY_TEXT, backends, 3, &count);
    litert_lm_loaded_file_delete(file);
    jdouble facts[] = {context, thinks, calls_tools, top_k, top_p, temperature, backends[0], backends[1], backends[2]};
    return to_doubles(env, facts, sizeof facts / sizeof *facts);
}

NATIVE(jlong, createEngine, jbyteArray path, jbyteArray backend, jbyteArray cache, jint context) {
    const char *model = borrow(env, path), *device = borrow(env, backend), *folder = borrow(env, cache);
    Handle settings = NULL, engine = NULL;
    int failed = litert_lm_engine_settings_create(model, device, NULL, NULL, &settings) ||
                 litert_lm_engine_settings_set_cache_dir(settings, folder) ||
                 litert_lm_engine_settings_set_max_num_tokens(settings, context) || /* or the GPU takes 4096 */
                 litert_lm_engine_settings_enable_benchmark(settings) ||            /* which counts a reply's tokens */
                 litert_lm_engine_create(settings, &engine);
    litert_lm_engine_settings_delete(settings);
    give_back(env, path, model);
    give_back(env, backend, device);
    give_back(env, cache, folder);
    return failed ? 0 : (jlong)engine;
}

NATIVE(void, deleteEngine, jlong engine) { litert_lm_engine_delete((Handle)engine); }

NATIVE(jbyteArray, firstPrompt, jlong engine, jbyteArray message, jboolean think) {
    const char *json = borrow(env, message), *rendered;
    Handle config = NULL, conversation = NULL;
    int failed = litert_lm_conversation_config_create(&config) ||
                 set_thinking(litert_lm_conversation_config_set_thinking_config, config, think, 0) ||
                 litert_lm_conversation_create((Handle)engine, config, &conversation) ||
                 litert_lm_conversation_render_message_to_string(conversation, json, &rendered);
    give_back(env, message, json);
    jbyteArray prompt = failed ? NULL : to_bytes(env, rendered);
    litert_lm_conversation_delete(conversation);
    litert_lm_conversation_config_delete(config);
    return prompt;
}

NATIVE(jlong, createConversation, jlong engine, jbyteArray history, jbyteArray tools, jint top_k, jfloat top_p,
       jfloat temperature, jint seed) {
    const char *messages = borrow(env, history), *offered = borrow(env, tools);
    Handle config = NULL, conversation = NULL;
    int failed = configure_conversation(messages, offered, top_k, top_p, temperature, seed, &config) ||
                 litert_lm_conversation_create((Handle)engine, config, &conversation);
    litert_lm_conversation_config_delete(config);
    give_back(env, history, messages);
    give_back(env, tools, offered);
    return failed ? 0 : (jlong)conversation;
}

NATIVE(void, deleteConversation, jlong conversation) { litert_lm_conversation_delete((Handle)conversation); }

/* Runs on a thread of the runtime's, which may end at any time, so it is attached to the VM only for the call.
   `stream` is an id and not a pointer, so a chunk that comes late can't touch freed memory. */
static void on_chunk(void *stream, Handle streamed) {
    JNIEnv *env;
    bool foreign = (*vm)->GetEnv(vm, (void **)&env, JNI_VERSION_1_6) == JNI_EDETACHED;
    if (foreign && (*vm)->AttachCurrentThread(vm, (void *)&env, NULL) != JNI_OK) return;
    Chunk chunk = read_chunk(streamed);
    jbyteArray bytes = to_bytes(env, chunk.error ? chunk.error : chunk.text);
    if (!(*env)->ExceptionCheck(env)) {
        (*env)->CallStaticVoidMethod(env, binding, deliver, (jlong)stream, chunk.error ? NULL : bytes,
                                     chunk.error ? bytes : NULL, (jboolean)chunk.last);
    }
    if ((*env)->ExceptionCheck(env)) (*env)->ExceptionDescribe(env); /* which also clears it */
    (*env)->DeleteLocalRef(env, bytes);
    if (foreign) (*vm)->DetachCurrentThread(vm);
}

NATIVE(jboolean, send, jlong conversation, jbyteArray message, jboolean think, jint max_tokens, jfloat repetition,
       jfloat presence, jfloat frequency, jboolean suppress_nothing, jlong stream) {
    const char *json = borrow(env, message);
    const int no_token = 1 << 30; /* an empty list would leave the bundle's own in force */
    Handle options = NULL;
    int failed = configure_reply(think, 0, max_tokens, &options) ||
                 set_penalties(options, repetition, presence, frequency) ||
                 (suppress_nothing && set_suppressed(options, &no_token, 1)) ||
                 litert_lm_conversation_send_message_stream((Handle)conversation, json, "{}", options, on_chunk,
                                                            (void *)stream);
    litert_lm_conversation_optional_args_delete(options);
    give_back(env, message, json);
    return !failed;
}

NATIVE(void, cancel, jlong conversation) { litert_lm_conversation_cancel_process((Handle)conversation); }

NATIVE(jint, tokenCount, jlong conversation) { return (jint)count_tokens((Handle)conversation); }

NATIVE(jint, prefilled, jlong conversation, jint turn) {
    Handle info = NULL;
    size_t tokens = 0;
    litert_lm_conversation_get_benchmark_info((Handle)conversation, &info);
    int failed = litert_lm_benchmark_info_get_prefill_token_count_at(info, turn, &tokens);
    litert_lm_benchmark_info_delete(info);
    return failed ? -1 : (jint)tokens;
}

NATIVE(jdoubleArray, decoded, jlong conversation) {
    jdouble tokens_and_seconds[2] = {0};
    Handle info = NULL;
    size_t turns = 0;
    litert_lm_conversation_get_benchmark_info((Handle)conversation, &info);
    litert_lm_benchmark_info_get_num_decode_turns(info, &turns);
    for (size_t turn = 0; turn < turns; turn++) {
        size_t tokens = 0;
        double speed = 0;
        litert_lm_benchmark_info_get_decode_token_count_at(info, turn, &tokens);
        litert_lm_benchmark_info_get_decode_tokens_per_sec_at(info, turn, &speed);
        if (speed > 0) tokens_and_seconds[0] += (double)tokens, tokens_and_seconds[1] += (double)tokens / speed;
    }
    litert_lm_benchmark_info_delete(info);
    return to_doubles(env, tokens_and_seconds, 2);
}

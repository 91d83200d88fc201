/* The native methods of LiteRtLm.java.

   Text crosses as byte arrays of UTF-8, because JNI's own strings are in a modified UTF-8 that breaks emoji. Arrays
   from Java end in a NUL. */
#include <jni.h>

#include "litert_lm.h"

#define NATIVE(result, name, ...) \
    JNIEXPORT result JNICALL      \
    Java_mobilize_android_internal_runtime_LiteRtLm_##name(JNIEnv *env, jclass type, ##__VA_ARGS__)

/* Declared here, since this is built without the NDK's headers. */
int pthread_key_create(int *key, void (*destructor)(void *));
int pthread_setspecific(int key, const void *value);

static JavaVM *vm;
static int attached; /* a key that has a value in each thread that was attached here */
static jclass binding;
static jmethodID deliver;

static void detach(void *unused) { (*vm)->DetachCurrentThread(vm); }

JNIEXPORT jint JNICALL JNI_OnLoad(JavaVM *loading, void *reserved) {
    JNIEnv *env;
    vm = loading;
    if (!is_known_runtime() || pthread_key_create(&attached, detach)) return JNI_ERR;
    if ((*vm)->GetEnv(vm, (void **)&env, JNI_VERSION_1_6) != JNI_OK) return JNI_ERR;
    /* Looked up now, because the runtime's threads have no class loader that knows the app. */
    jclass found = (*env)->FindClass(env, "mobilize/android/internal/runtime/LiteRtLm");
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

NATIVE(jbyteArray, lastError) { return to_bytes(env, litert_lm_get_last_error_message()); }

NATIVE(jlong, createEngine, jbyteArray path, jbyteArray backend, jbyteArray cache, jint context, jint threads) {
    const char *model = borrow(env, path), *device = borrow(env, backend), *folder = borrow(env, cache);
    Handle settings = NULL, engine = NULL;
    int failed = litert_lm_engine_settings_create(model, device, NULL, NULL, &settings) ||
                 litert_lm_engine_settings_set_cache_dir(settings, folder) ||
                 litert_lm_engine_settings_set_max_num_tokens(settings, context) || /* or the GPU takes 4096 */
                 (threads && litert_lm_engine_settings_set_num_threads(settings, threads)) ||
                 litert_lm_engine_create(settings, &engine);
    litert_lm_engine_settings_delete(settings);
    give_back(env, path, model);
    give_back(env, backend, device);
    give_back(env, cache, folder);
    return failed ? 0 : (jlong)engine;
}

NATIVE(void, deleteEngine, jlong engine) { litert_lm_engine_delete((Handle)engine); }

NATIVE(jintArray, tokenize, jlong engine, jbyteArray text) {
    const char *source = borrow(env, text);
    const int *ids;
    size_t count;
    Handle result = NULL;
    int failed = tokens_of((Handle)engine, source, &ids, &count, &result);
    give_back(env, text, source);
    jintArray tokens = failed ? NULL : (*env)->NewIntArray(env, (jsize)count);
    if (tokens) (*env)->SetIntArrayRegion(env, tokens, 0, (jsize)count, ids);
    litert_lm_tokenize_result_delete(result);
    return tokens;
}

NATIVE(jbyteArray, detokenize, jlong engine, jintArray tokens) {
    jint *ids = (*env)->GetIntArrayElements(env, tokens, NULL);
    const char *text;
    Handle result = NULL;
    int failed = text_of((Handle)engine, ids, (size_t)(*env)->GetArrayLength(env, tokens), &text, &result);
    (*env)->ReleaseIntArrayElements(env, tokens, ids, JNI_ABORT);
    jbyteArray bytes = failed ? NULL : to_bytes(env, text);
    litert_lm_detokenize_result_delete(result);
    return bytes;
}

NATIVE(jlong, createConversation, jlong engine, jint top_k, jfloat top_p, jfloat temperature, jint seed,
       jbyteArray history, jbyteArray tools, jint think, jbyteArray template, jboolean constrained,
       jboolean streams_calls) {
    ChatSetup setup = {
        top_k, top_p, temperature, seed, borrow(env, history), borrow(env, tools), think, borrow(env, template),
        constrained, streams_calls,
    };
    Handle conversation = NULL;
    int failed = create_conversation((Handle)engine, &setup, &conversation);
    give_back(env, history, setup.history);
    give_back(env, tools, setup.tools);
    give_back(env, template, setup.template);
    return failed ? 0 : (jlong)conversation;
}

NATIVE(jlong, cloneConversation, jlong conversation) {
    Handle copy = NULL;
    return litert_lm_conversation_clone((Handle)conversation, &copy) ? 0 : (jlong)copy;
}

NATIVE(void, deleteConversation, jlong conversation) { litert_lm_conversation_delete((Handle)conversation); }

NATIVE(jbyteArray, render, jlong conversation, jbyteArray message) {
    const char *json = borrow(env, message), *text;
    int failed = litert_lm_conversation_render_message_to_string((Handle)conversation, json, &text);
    give_back(env, message, json);
    return failed ? NULL : to_bytes(env, text);
}

/* Runs on a thread of the runtime's. Attaching that to the VM is slow, so it stays attached until it ends.
   `stream` is an id and not a pointer, so a chunk that comes late can't touch freed memory. */
static void on_chunk(void *stream, Handle streamed) {
    JNIEnv *env;
    if ((*vm)->GetEnv(vm, (void **)&env, JNI_VERSION_1_6) == JNI_EDETACHED) {
        if ((*vm)->AttachCurrentThreadAsDaemon(vm, (void *)&env, NULL) != JNI_OK) return;
        pthread_setspecific(attached, env);
    }
    Chunk chunk = read_chunk(streamed);
    jbyteArray bytes = to_bytes(env, chunk.error ? chunk.error : chunk.text);
    if (!(*env)->ExceptionCheck(env)) {
        (*env)->CallStaticVoidMethod(env, binding, deliver, (jlong)stream, chunk.error ? NULL : bytes,
                                     chunk.error ? bytes : NULL, (jboolean)chunk.last);
    }
    if ((*env)->ExceptionCheck(env)) (*env)->ExceptionDescribe(env); /* which also clears it */
    (*env)->DeleteLocalRef(env, bytes);
}

static int suppress(JNIEnv *env, Handle options, jintArray tokens) {
    jint *ids = (*env)->GetIntArrayElements(env, tokens, NULL);
    int failed = set_suppressed(options, ids, (size_t)(*env)->GetArrayLength(env, tokens));
    (*env)->ReleaseIntArrayElements(env, tokens, ids, JNI_ABORT);
    return failed;
}

NATIVE(jboolean, send, jlong conversation, jbyteArray message, jint think, jint budget, jint max_tokens, jint kind,
       jbyteArray constraint, jintArray suppressed, jfloat repetition, jfloat presence, jfloat frequency,
       jlong stream) {
    const char *json = borrow(env, message), *grammar = borrow(env, constraint);
    Handle options = NULL;
    int failed = configure_reply(think, budget, max_tokens, &options) ||
                 (kind && litert_lm_conversation_optional_args_set_constraint(options, kind, grammar)) ||
                 (suppressed && suppress(env, options, suppressed)) ||
                 set_penalties(options, repetition, presence, frequency) ||
                 litert_lm_conversation_send_message_stream((Handle)conversation, json, "{}", options, on_chunk,
                                                            (void *)stream);
    litert_lm_conversation_optional_args_delete(options);
    give_back(env, message, json);
    give_back(env, constraint, grammar);
    return !failed;
}

NATIVE(void, cancel, jlong conversation) { litert_lm_conversation_cancel_process((Handle)conversation); }

NATIVE(jint, tokenCount, jlong conversation) { return (jint)count_tokens((Handle)conversation); }

/* The native methods of Worker.java: the runner's worker, inside a process of the app.

   Android doesn't let one process of an app look at another, so this one samples its own memory. */
#include <jni.h>

#include "bionic.h"

#define MAX_SENSORS 32
#define NATIVE(result, name, ...) \
    JNIEXPORT result JNICALL Java_mobilize_chat_benchmark_Worker_##name(JNIEnv *env, jclass type, __VA_ARGS__)

LIBC int chdir(const char *);
LIBC int dup2(int, int);
LIBC int getpid(void);

/* `paths` is the job's folder and then the sensors' files. Each ends in a NUL, and an empty one ends the list. */
NATIVE(jboolean, begin, jbyteArray paths) {
    static char *sensors[MAX_SENSORS + 1];
    char *path = (char *)(*env)->GetByteArrayElements(env, paths, NULL); /* kept until the process is killed */
    if (!path || chdir(path) || !open_events()) return false;
    for (int count = 0; *(path += length(path) + 1) && count < MAX_SENSORS;) sensors[count++] = path;
    dup2(open("log", O_WRONLY | O_CREAT | O_APPEND, 0644), 2); /* an app's stderr leads nowhere */

    Event start = event("start");
    put_number(&start, "pid", getpid());
    emit(&start);
    watch_self(getpid(), sensors);
    return true;
}

NATIVE(jint, work, jint idle_s) { return work(idle_s); }

NATIVE(void, emit, jbyteArray kind, jbyteArray text) {
    jbyte *name = (*env)->GetByteArrayElements(env, kind, NULL), *words = (*env)->GetByteArrayElements(env, text, NULL);
    Event message = event((char *)name);
    put_text(&message, "text", (char *)words);
    emit(&message);
    (*env)->ReleaseByteArrayElements(env, kind, name, JNI_ABORT);
    (*env)->ReleaseByteArrayElements(env, text, words, JNI_ABORT);
}

NATIVE(void, end, jint code) {
    Event end = event("exit");
    put_number(&end, "code", code);
    put_number(&end, "peak_rss", child_peak());
    emit(&end);
}

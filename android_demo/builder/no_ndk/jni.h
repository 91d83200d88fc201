/* What mobilize uses of JNI on a 64-bit system, so that building needs no NDK and no JDK.
   Each function is at the index that the JNI specification gives it. */
#pragma once
#include <stdint.h>

typedef uint8_t jboolean;
typedef int8_t jbyte;
typedef int32_t jint, jsize;
typedef int64_t jlong;
typedef float jfloat;
typedef void *jobject, *jclass, *jbyteArray, *jintArray, *jmethodID;
typedef const union JniFunctions *JNIEnv;
typedef const union VmFunctions *JavaVM;

#define JNIEXPORT __attribute__((visibility("default")))
#define JNICALL
enum { JNI_OK = 0, JNI_ERR = -1, JNI_EDETACHED = -2, JNI_ABORT = 2, JNI_VERSION_1_6 = 0x00010006 };

#define AT(index, result, name, ...) \
    struct {                         \
        void *before##name[index];   \
        result (*name)(__VA_ARGS__); \
    }

union JniFunctions {
    AT(6, jclass, FindClass, JNIEnv *, const char *);
    AT(16, void, ExceptionDescribe, JNIEnv *);
    AT(21, jobject, NewGlobalRef, JNIEnv *, jobject);
    AT(23, void, DeleteLocalRef, JNIEnv *, jobject);
    AT(113, jmethodID, GetStaticMethodID, JNIEnv *, jclass, const char *, const char *);
    AT(141, void, CallStaticVoidMethod, JNIEnv *, jclass, jmethodID, ...);
    AT(171, jsize, GetArrayLength, JNIEnv *, jobject);
    AT(176, jbyteArray, NewByteArray, JNIEnv *, jsize);
    AT(179, jintArray, NewIntArray, JNIEnv *, jsize);
    AT(184, jbyte *, GetByteArrayElements, JNIEnv *, jbyteArray, jboolean *);
    AT(187, jint *, GetIntArrayElements, JNIEnv *, jintArray, jboolean *);
    AT(192, void, ReleaseByteArrayElements, JNIEnv *, jbyteArray, jbyte *, jint);
    AT(195, void, ReleaseIntArrayElements, JNIEnv *, jintArray, jint *, jint);
    AT(208, void, SetByteArrayRegion, JNIEnv *, jbyteArray, jsize, jsize, const jbyte *);
    AT(211, void, SetIntArrayRegion, JNIEnv *, jintArray, jsize, jsize, const jint *);
    AT(228, jboolean, ExceptionCheck, JNIEnv *);
};

union VmFunctions {
    AT(5, jint, DetachCurrentThread, JavaVM *);
    AT(6, jint, GetEnv, JavaVM *, void **, jint);
    AT(7, jint, AttachCurrentThreadAsDaemon, JavaVM *, JNIEnv **, void *);
};

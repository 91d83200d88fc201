package mobilize.chat.benchmark;

import static java.nio.charset.StandardCharsets.UTF_8;

import android.content.Context;
import java.io.File;

/**
 * Takes steps from a job's folder, and writes `events` there. That is the work of the runner's own worker, through
 * benchmark_jni.c, or else of a {@link LibraryWorker}.
 */
final class Worker {
    private Worker() {}

    /** Returns after the last step. A process can do this once. {@code app} is null for the runner's worker. */
    static void run(String folder, String[] sensors, int idleSeconds, Context app) {
        // Android starts a bound service again when its process dies, and the job must not run twice.
        if (new File(folder, "started").mkdir()) {
            System.loadLibrary("benchmark_jni");
            if (begin(bytes(folder + '\0' + String.join("\0", sensors) + '\0'))) {
                end(app == null ? work(idleSeconds) : new LibraryWorker(app).work(new File(folder), idleSeconds));
            }
        }
    }

    static void say(String kind, String text) {
        emit(bytes(kind), bytes(text.replace("\0", "")));
    }

    private static byte[] bytes(String text) {
        return (text + '\0').getBytes(UTF_8);
    }

    private static native boolean begin(byte[] paths);

    private static native int work(int idleSeconds);

    private static native void emit(byte[] kind, byte[] text);

    private static native void end(int code);
}

package mobilize.android.internal.runtime;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.util.Map;
import java.util.Queue;
import java.util.concurrent.ConcurrentHashMap;

/** LiteRT-LM's C API, through mobilize_jni.c. A call that fails returns 0, false or null; {@link #failure} says why. */
final class LiteRtLm {
    /** Where the pieces of each running reply go, by the number given to {@link #send}. */
    static final Map<Long, Queue<Piece>> STREAMS = new ConcurrentHashMap<>();

    private LiteRtLm() {}

    /** With 0 threads, the runtime chooses. */
    static native long createEngine(byte[] path, byte[] backend, byte[] cacheFolder, int context, int threads);

    static native void deleteEngine(long engine);

    static native int[] tokenize(long engine, byte[] text);

    static native byte[] detokenize(long engine, int[] tokens);

    /** The arguments are those of ChatSetup in litert_lm.h. */
    static native long createConversation(
            long engine, int topK, float topP, float temperature, int seed, byte[] history, byte[] tools, int think,
            byte[] template, boolean constrained, boolean streamsCalls);

    static native long cloneConversation(long conversation);

    static native void deleteConversation(long conversation);

    static native byte[] render(long conversation, byte[] message);

    /** Starts a reply and returns at once. The arguments are those of {@link Decoding}. */
    static native boolean send(
            long conversation, byte[] message, int think, int budget, int maxTokens, int constraintType,
            byte[] constraint, int[] suppressed, float repetition, float presence, float frequency, long stream);

    static native void cancel(long conversation);

    static native int tokenCount(long conversation);

    private static native byte[] lastError();

    /** The reason for this thread's last failed call. */
    static Refused failure(String action) {
        return new Refused(action, text(lastError()));
    }

    /** The text as a C string. */
    static byte[] bytes(String text) {
        return (text + '\0').getBytes(UTF_8);
    }

    static String text(byte[] bytes) {
        return bytes == null ? "" : new String(bytes, UTF_8);
    }

    /** The thinking switch as C takes it. Null leaves it to the bundle. */
    static int of(Boolean think) {
        return think == null ? -1 : think ? 1 : 0;
    }

    /** Called from C, on a thread of the runtime's. */
    private static void deliver(long stream, byte[] json, byte[] error, boolean last) {
        Queue<Piece> pieces = STREAMS.get(stream);
        if (pieces != null) {
            pieces.add(new Piece(text(json), text(error), last));
        }
    }
}

package mobilize.chat.engine;

import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.ThreadLocalRandom;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.concurrent.atomic.AtomicLong;
import org.json.JSONArray;
import org.json.JSONException;
import org.json.JSONObject;

/** One of the runtime's conversations. Use it from one thread. After a stop or a failure it never answers again. */
final class Conversation implements AutoCloseable {
    private static final long POLL_MS = 20;
    private static final AtomicLong NEXT_STREAM = new AtomicLong();

    private final Engine engine;
    private final long handle;
    private int prefills; // this and the next two are counts from before the latest message
    private int tokensBefore;
    private double decodedBefore;

    Conversation(Engine engine, JSONArray history, JSONArray tools) throws ChatException {
        this.engine = engine;
        Model model = engine.model;
        handle = LiteRtLm.createConversation(
                engine.handle,
                LiteRtLm.bytes(history.length() == 0 ? "" : history.toString()),
                LiteRtLm.bytes(tools.length() == 0 ? "" : tools.toString()),
                engine.topK,
                model.topP,
                model.temperature,
                ThreadLocalRandom.current().nextInt(Integer.MAX_VALUE));
        if (handle == 0) {
            throw LiteRtLm.failure();
        }
    }

    /**
     * Streams the answer to a message into {@code reply}. Any thread may set {@code stop}. However this ends, it ends
     * only once the runtime has stopped decoding, so it is then safe to close everything.
     */
    void send(JSONObject message, boolean think, int maxTokens, AtomicBoolean stop, Reply reply) throws ChatException {
        tokensBefore = tokenCount();
        decodedBefore = decoded()[0];
        while (LiteRtLm.prefilled(handle, prefills) >= 0) {
            prefills++;
        }
        long stream = NEXT_STREAM.incrementAndGet();
        BlockingQueue<LiteRtLm.Chunk> chunks = new LinkedBlockingQueue<>();
        LiteRtLm.STREAMS.put(stream, chunks);
        LiteRtLm.Chunk chunk = null;
        boolean started = false;
        try {
            started = LiteRtLm.send(
                    handle,
                    LiteRtLm.bytes(message.toString()),
                    think,
                    maxTokens,
                    engine.repetitionPenalty,
                    engine.model.presencePenalty,
                    engine.model.frequencyPenalty,
                    engine.model.suppressesCharacters,
                    stream);
            if (!started) {
                throw LiteRtLm.failure();
            }
            while ((chunk == null || !chunk.last) && !stop.get()) {
                chunk = next(chunks);
                if (chunk != null && chunk.error != null) {
                    throw ChatException.ofRuntime(chunk.error);
                }
                if (chunk != null && chunk.json != null && !chunk.json.isEmpty()) {
                    reply.add(Json.parse(chunk.json));
                }
            }
        } catch (JSONException e) {
            throw new ChatException("LiteRT-LM sent a reply that can't be read: " + e.getMessage());
        } finally {
            // A workaround: the cancel is repeated, because the runtime ignores it for work that hasn't begun.
            while (started && (chunk == null || !chunk.last)) {
                LiteRtLm.cancel(handle);
                chunk = next(chunks);
            }
            LiteRtLm.STREAMS.remove(stream);
        }
    }

    private static LiteRtLm.Chunk next(BlockingQueue<LiteRtLm.Chunk> chunks) {
        try {
            return chunks.poll(POLL_MS, TimeUnit.MILLISECONDS);
        } catch (InterruptedException e) {
            return null; // Leaving early would let memory be freed under the runtime. `stop` is the way out.
        }
    }

    /** The tokens that the model has seen or written. */
    int tokenCount() {
        return LiteRtLm.tokenCount(handle);
    }

    /** The tokens that the model held at the end of the latest reply, before the runtime dropped its thought. */
    int reach() {
        return tokensBefore + LiteRtLm.prefilled(handle, prefills) + (int) (decoded()[0] - decodedBefore);
    }

    /** The tokens decoded so far, and the seconds that they took. */
    double[] decoded() {
        return LiteRtLm.decoded(handle);
    }

    @Override
    public void close() {
        LiteRtLm.deleteConversation(handle);
    }
}

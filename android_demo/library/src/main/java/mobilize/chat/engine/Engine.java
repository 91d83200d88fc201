package mobilize.chat.engine;

import java.io.File;
import java.util.concurrent.atomic.AtomicBoolean;
import org.json.JSONArray;

/** A loaded model. Close its conversations before it. */
final class Engine implements AutoCloseable {
    private static final String MARKER = "mobilizemarker";

    final Model model;
    final Backend backend;
    final long handle;
    /** The sampler's top-k. With 1, replies are greedy. */
    final int topK;
    final float repetitionPenalty;
    /** Whether the thinking switch also changes the start of the prompt, as SmolLM3's does. */
    final boolean switchChangesStart;

    /** Loads the model, which takes seconds. The first load also writes a {@link WeightCache} to the folder. */
    Engine(Model model, Backend backend, Bot bot, File cacheFolder) throws ChatException {
        this.model = model;
        this.backend = backend;
        topK = bot.greedy ? 1 : model.topK;
        repetitionPenalty = bot.repetitionPenalty > 0 ? bot.repetitionPenalty : model.repetitionPenalty;
        handle = LiteRtLm.createEngine(
                LiteRtLm.bytes(model.file.getPath()),
                LiteRtLm.bytes(backend == Backend.GPU ? "gpu" : "cpu"),
                LiteRtLm.bytes(cacheFolder.getPath()),
                model.context);
        if (handle == 0) {
            throw LiteRtLm.failure();
        }
        String start = model.thinks ? promptStart(true) : "";
        switchChangesStart = model.thinks && (start == null || !start.equals(promptStart(false)));
        if (backend == Backend.GPU) {
            // A phone with no usable OpenCL can get this far, and fail only at its first token.
            try (Conversation trial = new Conversation(this, new JSONArray(), new JSONArray())) {
                trial.send(History.user("Hi"), false, 1, new AtomicBoolean(), new Reply());
            } catch (ChatException e) {
                close();
                throw e;
            }
        }
    }

    /** What the template puts before the first message. Null if the runtime doesn't say. */
    private String promptStart(boolean think) {
        byte[] prompt = LiteRtLm.firstPrompt(handle, LiteRtLm.bytes(History.user(MARKER).toString()), think);
        return prompt == null ? null : LiteRtLm.text(prompt).split(MARKER, -1)[0];
    }

    @Override
    public void close() {
        LiteRtLm.deleteEngine(handle);
    }
}

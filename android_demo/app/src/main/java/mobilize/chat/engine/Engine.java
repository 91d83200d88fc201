package mobilize.chat.engine;

import java.io.File;
import java.util.concurrent.atomic.AtomicBoolean;
import org.json.JSONArray;

/** A loaded model. Close its conversations before it. */
final class Engine implements AutoCloseable {
    final Model model;
    final Backend backend;
    final long handle;

    /** Takes seconds. The first load also writes a {@link WeightCache} to the folder. */
    Engine(Model model, Backend backend, File cacheFolder) throws ChatException {
        this.model = model;
        this.backend = backend;
        handle = LiteRtLm.createEngine(
                LiteRtLm.bytes(model.file.getPath()),
                LiteRtLm.bytes(backend == Backend.GPU ? "gpu" : "cpu"),
                LiteRtLm.bytes(cacheFolder.getPath()),
                model.context);
        if (handle == 0) {
            throw LiteRtLm.failure();
        }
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

    @Override
    public void close() {
        LiteRtLm.deleteEngine(handle);
    }
}

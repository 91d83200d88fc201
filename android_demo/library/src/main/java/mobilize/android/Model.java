package mobilize.android;

import android.content.Context;
import java.io.IOException;
import java.util.concurrent.CompletableFuture;
import java.util.function.Supplier;
import mobilize.android.internal.base.Disk;
import mobilize.android.internal.base.Threads;
import mobilize.android.internal.chat.Loaded;
import mobilize.android.internal.delivery.Launcher;
import mobilize.android.internal.delivery.Loader;
import mobilize.android.internal.delivery.Order;
import mobilize.android.internal.delivery.Task;
import org.jspecify.annotations.Nullable;

/**
 * A loaded model. Call it and its chats from any thread: each method returns at once. A future completes on a
 * background thread, and cancelling it stops its work.
 */
public final class Model implements AutoCloseable {
    public final ModelInfo info;
    public final Backend backend;
    /** Why the model runs on the CPU though it was meant for the GPU, or null. */
    public final @Nullable String gpuFailure;

    final Loaded loaded;
    volatile boolean closed;
    private final Launcher launcher;

    private Model(Launcher launcher) {
        loaded = launcher.model;
        info = new ModelInfo(loaded.engine.bundle, loaded.engine.context);
        backend = loaded.engine.backend;
        gpuFailure = launcher.gpuFailure;
        this.launcher = launcher;
    }

    public static CompletableFuture<Model> load(Context context, Source source) {
        return load(context, source, new LoadOptions());
    }

    /**
     * Brings a model to the phone if need be, and loads it. That takes seconds, and longest the first time. A download
     * goes on in the background if the load is cancelled or the process ends.
     */
    public static CompletableFuture<Model> load(Context context, Source source, LoadOptions options) {
        CompletableFuture<Model> result = new CompletableFuture<>();
        return withLoader(context, options.orderFor(source), result, loader -> {
            Model model = new Model(loader.load());
            if (!result.complete(model)) {
                model.close();
            }
            return model;
        });
    }

    /**
     * Downloads now what the next load of a source should use, and says whether that is another model. Unlike the
     * check that follows each load, it reports a failure.
     */
    public static CompletableFuture<Boolean> update(Context context, Source source, LoadOptions options) {
        return withLoader(context, options.orderFor(source), new CompletableFuture<>(), Loader::update);
    }

    /** Deletes what the library keeps for a source, and ends its download. A load that is running is waited for. */
    public static CompletableFuture<@Nullable Void> delete(Context context, Source source) {
        return withLoader(context, new LoadOptions().orderFor(source), new CompletableFuture<>(), loader -> {
            loader.delete();
            return null;
        });
    }

    private interface Work<T> {
        T with(Loader loader) throws IOException;
    }

    private static <T> CompletableFuture<T> withLoader(
            Context context, Order order, CompletableFuture<T> result, Work<T> work) {
        Context app = context.getApplicationContext();
        return Threads.complete(result, () -> {
            try {
                return work.with(new Loader(app, order, new Task(result::isDone, order.listener)));
            } catch (IOException e) {
                throw Disk.failure(e);
            }
        });
    }

    public Chat chat() {
        return chat(new ChatOptions());
    }

    /** Starts a chat. It holds only its messages, so it needs no closing. */
    public Chat chat(ChatOptions options) {
        return new Chat(this, options);
    }

    /** Stops every reply, and frees the model. Another may be loaded at once. */
    @Override
    public synchronized void close() {
        if (!closed) {
            closed = true;
            launcher.close();
        }
    }

    /** Queues work for the runtime's thread. It fails if the model has been closed, so it never follows the freeing. */
    synchronized <T> CompletableFuture<T> submit(Supplier<T> work) {
        CompletableFuture<T> refused = new CompletableFuture<>();
        refused.completeExceptionally(new IllegalStateException("This model has been closed. Load it again."));
        return closed ? refused : CompletableFuture.supplyAsync(work, Threads.RUNTIME);
    }
}

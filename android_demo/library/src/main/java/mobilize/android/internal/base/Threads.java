package mobilize.android.internal.base;

import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import java.util.concurrent.ThreadFactory;
import java.util.function.Supplier;

/**
 * The library's threads. One of them alone calls the runtime, in the order asked, so nothing is freed while it is in
 * use. The app's own code never runs there, so it may wait for anything.
 */
public final class Threads {
    private static final long STACK_BYTES = 8 << 20;
    public static final Executor RUNTIME = Executors.newSingleThreadExecutor(named("mobilize-runtime"));
    public static final Executor BACKGROUND = Executors.newCachedThreadPool(named("mobilize"));

    private Threads() {}

    private static ThreadFactory named(String name) {
        return work -> {
            Thread thread = new Thread(null, work, name, STACK_BYTES);
            thread.setDaemon(true);
            thread.setPriority(Thread.NORM_PRIORITY); // or it would keep that of the first caller
            return thread;
        };
    }

    /** Does some work on the runtime's thread, and waits for it. */
    public static <T> T onRuntime(Supplier<T> work) {
        return await(CompletableFuture.supplyAsync(work, RUNTIME));
    }

    /** Waits for a result. A failure is thrown as it was. */
    public static <T> T await(CompletableFuture<T> result) {
        try {
            return result.join();
        } catch (CompletionException e) {
            throw e.getCause() instanceof RuntimeException cause ? cause : e;
        }
    }

    /** Does some work in the background, and completes {@code result} with its value or its failure. */
    public static <T> CompletableFuture<T> complete(CompletableFuture<T> result, Callable<T> work) {
        BACKGROUND.execute(() -> {
            try {
                result.complete(work.call());
            } catch (Throwable e) {
                result.completeExceptionally(e);
            }
        });
        return result;
    }
}

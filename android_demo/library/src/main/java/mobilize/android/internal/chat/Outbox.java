package mobilize.android.internal.chat;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.function.BooleanSupplier;
import java.util.function.Consumer;
import mobilize.android.Chunk;

/** Carries a reply's chunks from the runtime's thread to the app, so that a slow listener doesn't hold the model up. */
public final class Outbox {
    private static final Chunk END = new Chunk(Chunk.Kind.TEXT, "");

    final BooleanSupplier stopped;
    /** Only the runtime's thread may read it. */
    boolean hasBegun;
    private final BlockingQueue<Chunk> waiting = new LinkedBlockingQueue<>();
    private final List<Chunk> delivered = new ArrayList<>();

    public Outbox(BooleanSupplier stopped) {
        this.stopped = stopped;
    }

    void add(Chunk chunk) {
        hasBegun = true;
        waiting.add(chunk);
    }

    public void end() {
        waiting.add(END);
    }

    /** Passes on each chunk until the end, and none after a stop. Returns whether it passed on all. */
    public boolean deliver(Consumer<Chunk> listener) throws InterruptedException {
        boolean all = true;
        for (Chunk chunk = waiting.take(); chunk != END; chunk = waiting.take()) {
            synchronized (this) {
                all &= !stopped.getAsBoolean() && delivered.add(chunk);
            }
            if (all) {
                listener.accept(chunk);
            }
        }
        return all;
    }

    /** What the app has got. After a stop, this no longer changes. */
    public synchronized List<Chunk> delivered() {
        return new ArrayList<>(delivered);
    }
}

package mobilize.android.internal.delivery;

import java.util.concurrent.CancellationException;
import java.util.function.BooleanSupplier;
import java.util.function.Consumer;
import mobilize.android.Progress;
import mobilize.android.Progress.Stage;

/** Work that reports its progress, and ends with a CancellationException once it has been stopped. */
public final class Task {
    private static final long NAP_MILLIS = 50;

    private final BooleanSupplier stopped;
    private final Consumer<Progress> listener;
    private Progress last;

    public Task(BooleanSupplier stopped, Consumer<Progress> listener) {
        this.stopped = stopped;
        this.listener = listener;
    }

    /** The listener hears of each new stage and each new percent. */
    void report(Stage stage, long doneBytes, long totalBytes) {
        check();
        Progress progress = new Progress(stage, doneBytes, totalBytes);
        if (last == null || last.stage != stage || last.percent != progress.percent) {
            last = progress;
            listener.accept(progress);
        }
    }

    void check() {
        if (stopped.getAsBoolean()) {
            throw new CancellationException();
        }
    }

    void sleep(long millis) {
        try {
            for (long left = millis; left > 0; left -= NAP_MILLIS) {
                Thread.sleep(Math.min(left, NAP_MILLIS));
                check();
            }
        } catch (InterruptedException e) {
            throw new CancellationException();
        }
    }
}

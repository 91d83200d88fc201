package mobilize.chat;

import static org.robolectric.Shadows.shadowOf;

import android.content.Context;
import android.net.Uri;
import android.provider.OpenableColumns;
import java.io.File;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.function.Predicate;
import mobilize.chat.State.Phase;
import mobilize.support.Known;
import org.robolectric.fakes.RoboCursor;

/** One start of the app's process, without its screen. */
final class Running {
    final ChatController controller;
    final List<Phase> phases = new CopyOnWriteArrayList<>();
    final List<Integer> percents = new CopyOnWriteArrayList<>();
    private final Context app;
    private volatile int atRest;
    private int asked;

    Running(Context app) {
        this.app = app;
        controller = new ChatController(app);
        controller.addListener(() -> {
            State state = controller.state();
            if (phases.isEmpty() || phases.get(phases.size() - 1) != state.phase) {
                phases.add(state.phase);
            }
            if (state.phase == Phase.COPYING) {
                percents.add(state.percent);
            }
            if (state.phase == Phase.READY || state.phase == Phase.WAITING || state.phase == Phase.CLOSED) {
                atRest++;
            }
        });
    }

    /** Asks for one task, and doesn't wait for it. */
    void begin(Runnable task) {
        asked++;
        task.run();
    }

    /** Asks for one task, and waits until all are done. */
    State after(Runnable task) throws InterruptedException {
        begin(task);
        return settled();
    }

    State settled() throws InterruptedException {
        return until(state -> atRest == asked);
    }

    State until(Predicate<State> condition) throws InterruptedException {
        Known.waitUntil(() -> condition.test(controller.state()));
        return controller.state();
    }

    State open() throws InterruptedException {
        return after(controller::open);
    }

    State send(String message, boolean think) throws InterruptedException {
        return after(() -> controller.send(message, think));
    }

    State pick(File file) throws InterruptedException {
        return after(() -> controller.pick(source(file)));
    }

    /** Returns in the middle of the reply. */
    void talk() throws InterruptedException {
        int earlier = settled().turns.size();
        begin(() -> controller.send("Hi", false));
        until(state -> state.turns.size() > earlier && !state.turns.get(earlier).answer().isEmpty());
    }

    PickedDocument source(File file) {
        return source(file, file.length());
    }

    PickedDocument source(File file, long statedSize) {
        RoboCursor facts = new RoboCursor();
        facts.setColumnNames(List.of(OpenableColumns.DISPLAY_NAME, OpenableColumns.SIZE));
        facts.setResults(new Object[][] {{file.getName(), String.valueOf(statedSize)}});
        shadowOf(app.getContentResolver()).setCursor(Uri.fromFile(file), facts);
        return new PickedDocument(app.getContentResolver(), Uri.fromFile(file));
    }
}

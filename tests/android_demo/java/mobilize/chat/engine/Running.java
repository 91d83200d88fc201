package mobilize.chat.engine;

import java.io.File;
import java.io.FileInputStream;
import java.io.IOException;
import java.io.InputStream;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.function.Predicate;
import mobilize.chat.engine.State.Phase;

/** One start of the app's process, without its screen. */
final class Running {
    final ChatController controller;
    final List<Phase> phases = new CopyOnWriteArrayList<>();
    final List<Integer> percents = new CopyOnWriteArrayList<>();
    private volatile int atRest;
    private int asked;

    Running(File folder, File pushed, PackedBundle packed, long installedAt, long ramBytes) {
        ModelStore store = new ModelStore(folder, pushed, packed, installedAt);
        controller = new ChatController(folder, store, new Bot("", List.of(new Calculator()), false, 0), ramBytes);
        controller.addListener(() -> {
            State state = controller.state();
            if (phases.isEmpty() || phases.get(phases.size() - 1) != state.phase) {
                phases.add(state.phase);
            }
            if (state.phase == Phase.COPYING || state.phase == Phase.ASSEMBLING) {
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

    static Source source(File file) {
        return new Source() {
            @Override
            public String name() {
                return file.getName();
            }

            @Override
            public long size() {
                return file.length();
            }

            @Override
            public InputStream open() throws IOException {
                return new FileInputStream(file);
            }
        };
    }
}

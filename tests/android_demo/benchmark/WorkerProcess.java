package mobilize.chat.benchmark;

import android.content.Context;

/** The process of a ModelService. It lasts until it is killed, or until the JVM that started it ends. */
public final class WorkerProcess {
    public static void main(String[] arguments) throws Exception {
        run(null);
    }

    static void run(Context app) throws Exception {
        new Thread(() -> Worker.run(System.getProperty("folder"), new String[0], Integer.getInteger("idle"), app))
                .start();
        System.in.read();
        Runtime.getRuntime().halt(0);
    }
}

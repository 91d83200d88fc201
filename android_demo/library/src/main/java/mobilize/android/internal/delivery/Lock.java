package mobilize.android.internal.delivery;

import java.io.File;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/** Shuts out other threads and other processes. The system releases it if its process is killed. */
final class Lock implements AutoCloseable {
    private static final long POLL_MILLIS = 20;
    /** A file lock belongs to the whole process, and closing any handle of its file releases it. */
    private static final Set<File> HELD_HERE = ConcurrentHashMap.newKeySet();

    private final File file;
    private RandomAccessFile handle;

    private Lock(File file) {
        this.file = file;
    }

    /** Null if another holds it. */
    static Lock ifFree(File file) throws IOException {
        if (!HELD_HERE.add(file)) {
            return null;
        }
        Lock lock = new Lock(file);
        boolean taken = false;
        try {
            lock.handle = new RandomAccessFile(file, "rw");
            taken = lock.handle.getChannel().tryLock() != null;
        } finally {
            if (!taken) {
                lock.close();
            }
        }
        return taken ? lock : null;
    }

    static Lock await(File file, Task task, Runnable meanwhile) throws IOException {
        Lock lock;
        while ((lock = ifFree(file)) == null) {
            meanwhile.run();
            task.sleep(POLL_MILLIS);
        }
        return lock;
    }

    @Override
    public void close() throws IOException {
        try {
            if (handle != null) {
                handle.close();
            }
        } finally {
            HELD_HERE.remove(file);
        }
    }
}

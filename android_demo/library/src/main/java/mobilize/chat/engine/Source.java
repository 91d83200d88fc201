package mobilize.chat.engine;

import java.io.IOException;
import java.io.InputStream;

/** A bundle that can only be read as a stream, such as a document from the file picker. */
public interface Source {
    String name() throws IOException;

    /** In bytes, or 0 if unknown. */
    long size() throws IOException;

    InputStream open() throws IOException;
}

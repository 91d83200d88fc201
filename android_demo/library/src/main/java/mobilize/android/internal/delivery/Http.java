package mobilize.android.internal.delivery;

import java.io.IOException;
import java.net.HttpURLConnection;
import java.net.URL;
import mobilize.android.MobilizeException;

/** Requests over HTTPS. A fault that may pass is an IOException. */
final class Http {
    /** How long a server may stay silent, and the first wait before another try. Tests shorten them. */
    static int timeoutMillis = 30_000;
    static int retryMillis = 1000;

    /** An answer of the server's that trying again won't change. */
    static final class Refusal extends MobilizeException {
        private static final long serialVersionUID = 1;

        Refusal(String url, String why) {
            super(Kind.NETWORK, url + " can't be downloaded: " + why + ".");
        }
    }

    private Http() {}

    /** Asks for a file from a byte on. The caller disconnects. Android follows a redirect only if it keeps to HTTPS. */
    static HttpURLConnection get(String url, long from) throws IOException {
        HttpURLConnection connection = (HttpURLConnection) new URL(url).openConnection();
        connection.setConnectTimeout(timeoutMillis);
        connection.setReadTimeout(timeoutMillis);
        connection.setUseCaches(false);
        connection.setRequestProperty("Accept-Encoding", "identity");
        if (from > 0) {
            connection.setRequestProperty("Range", "bytes=" + from + "-");
        }
        int status = connection.getResponseCode();
        if (status == HttpURLConnection.HTTP_OK || status == HttpURLConnection.HTTP_PARTIAL) {
            return connection;
        }
        connection.disconnect();
        if (status < 0 || status == HttpURLConnection.HTTP_CLIENT_TIMEOUT || status == 429 || status >= 500) {
            throw new IOException("the server answered " + status);
        }
        throw new Refusal(url, "the server answered " + status);
    }

    static MobilizeException failure(String url, IOException cause) {
        String message = url + " can't be downloaded: " + cause.getMessage() + ". Check the network, and try again.";
        return new MobilizeException(MobilizeException.Kind.NETWORK, message, cause);
    }
}
